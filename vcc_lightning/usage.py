"""How much of its vocabulary a teacher uses."""

from collections.abc import Sequence

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from vcc_lightning.objective import entropy

_UNUSED_SHARE_OF_EVEN_USE = 0.01
_SYNONYMS_COSINE = 0.99


def unused_data(data_use: Sequence[float]) -> list[int]:
    return [datum for datum, share in enumerate(data_use) if share < _UNUSED_SHARE_OF_EVEN_USE / len(data_use)]


def data_in_use(data_use: Sequence[float]) -> float:
    """exp H(f_T): as many data, used evenly, would have the same entropy."""
    return float(entropy(torch.tensor(data_use, dtype=torch.float64).log()).exp())


def distinct_data(teacher: Tensor) -> int:
    """The data that q(d|h) [K, N] uses, with synonyms counted once: those picked for the same hypotheses.

    A silent teacher uses all of its data, but they are all synonyms.
    """
    unused = unused_data(teacher.mean(1).tolist())
    directions = normalize(teacher[[datum for datum in range(len(teacher)) if datum not in unused]].double())
    return int(connected_components((directions @ directions.T > _SYNONYMS_COSINE).numpy())[0])
