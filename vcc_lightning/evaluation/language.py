"""The structure of a language: two measures of how compositional it is, and what each position tells."""

import torch
from scipy.stats import spearmanr
from torch import Tensor
from torch.nn.functional import one_hot
from torch.special import entr
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class _LanguageMetric(Metric):
    """A measure of hypotheses [N, A] and their messages [N, L], both as whole numbers. It is NaN where undefined."""

    full_state_update, higher_is_better = False, True
    attributes: list[Tensor]
    messages: list[Tensor]

    def __init__(self) -> None:
        # Only rank 0 scores a language.
        super().__init__(sync_on_compute=False)
        for name in ("attributes", "messages"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, attributes: Tensor, messages: Tensor) -> None:
        self.attributes.append(attributes.long())
        self.messages.append(messages.long())


class TopographicSimilarity(_LanguageMetric):
    """Spearman's correlation, over all pairs, of the Hamming distances between hypotheses and between their messages.

    From Brighton and Kirby, "Understanding linguistic evolution by visualizing the emergence of topographic
    mappings", Artificial Life, 2006.
    """

    def compute(self) -> Tensor:
        apart = [torch.pdist(dim_zero_cat(side).double(), 0) for side in (self.attributes, self.messages)]
        is_defined = all(len(distances.unique()) > 1 for distances in apart)
        return torch.tensor(spearmanr(*apart).statistic if is_defined else torch.nan, dtype=torch.float64)


class PositionalDisentanglement(_LanguageMetric):
    """The mean, over the positions that vary, of (I(symbol; a₁) - I(symbol; a₂)) / H(symbol).

    a₁ and a₂ are the two attributes that the position tells most about. From Chaabouni, Kharitonov, Bouchacourt,
    Dupoux and Baroni, "Compositionality and generalization in emergent languages", ACL 2020.
    """

    def compute(self) -> Tensor:
        joint = joint_shares(dim_zero_cat(self.attributes), one_hot(dim_zero_cat(self.messages)).double())
        information, entropy = mutual_information(joint), entr(joint[0].sum(0)).sum(-1)
        first, second = torch.cat([information, torch.zeros_like(information[:1])]).topk(2, 0).values
        return ((first - second) / entropy)[entropy > 1e-12].mean()


def joint_shares(attributes: Tensor, symbols: Tensor) -> Tensor:
    """P(value, symbol) [A, V, L, K] for `attributes` [N, A] and each position's chances of `symbols` [N, L, K]."""
    return torch.einsum("nav,nlk->avlk", one_hot(attributes.long()).double(), symbols) / len(symbols)


def mutual_information(joint: Tensor) -> Tensor:
    """Between each attribute and each position [A, L], in nats, from `joint_shares`."""
    return (entr(joint.sum(1)).sum(-1) + entr(joint.sum(3)).sum(1) - entr(joint).sum((1, 3))).clamp_min(0)
