"""A tokeniser's agents: a learner that adds up one vector for each symbol, and the best response to that learner."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Teacher, mlp
from vcc_lightning.agents.formats import Dimension, format_of, of_symbols, sum_of_rows
from vcc_lightning.agents.learner import NetworkLearner
from vcc_lightning.agents.sequences import Beam
from vcc_lightning.errors import InputError, require_at_most, require_positive

_WIDEST_BEAM = 4_096
# Least squares and the search each hold a square matrix of this side.
_MOST_VECTORS = 8_192
_SMALLEST_EPSILON = 1e-9


class AdditiveLearner(NetworkLearner):
    """p(h|d) with the mean Σ_l codebooks[l, d_l], to which a network may add a correction.

    Under another likelihood than `squared_error`, the sum gives that likelihood's parameters.

    Args:
        vocabulary_size: K, the number of symbols, or a channel such as `vcc.Messages(16, 4)`.
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        covariance: As for MLPLearner.
        depth: The number of linear layers of the correction, which starts at 0. At depth 0 there is none.
        width: The number of units in each of the correction's hidden layers.
        variance_floor: Added to a Gaussian's variances, as a share of the hypotheses' own variance.

    Examples:
        >>> learner = vcc.AdditiveLearner(vcc.Messages(16, 4), dimension=8, covariance="squared_error")
        >>> learner(torch.tensor([[0, 3, 15, 1]])).mean.shape
        torch.Size([1, 8])
    """

    def __init__(
        self,
        vocabulary_size: int,
        dimension: Dimension,
        covariance: str,
        depth: int = 0,
        width: int = 256,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        super().__init__(vocabulary_size, dimension, covariance, variance_floor)
        data, outputs = self.format, self.output_count
        if data.is_continuous or getattr(data, "ordered", False):
            raise InputError(
                "an AdditiveLearner has a vector for each symbol, so it takes no vectors or ordered symbols"
            )
        length = data.length or 1
        self.codebooks = nn.Parameter(0.1 * torch.randn(length, data.learner_inputs // length, outputs))
        self.correction = (
            mlp(outputs, outputs, depth=depth, width=width, owner="learner", smooth=True) if depth else None
        )
        for weight in self.correction[-1].parameters() if self.correction else ():
            nn.init.zeros_(weight)
        self._embed_candidates_with(lambda: self._candidate_mlp(3, width))

    def _outputs(self, data: Tensor) -> Tensor:
        table = self.codebooks.flatten(0, 1)
        with torch.autocast(data.device.type, enabled=False):
            is_lookup = self.format.length and not data.is_floating_point()
            sums = sum_of_rows(table, data) if is_lookup else self._inputs(data) @ table
        return sums + self.correction(sums).to(sums.dtype) if self.correction else sums


class BeamTeacher(Teacher):
    """The best response to an AdditiveLearner, q(d|h) ∝ μ(d) u(d) p(h|d)^(1/ε), among the messages of a beam search.

    It has no parameters. Under δ > 0, u has a factor for each position and symbol, which evens the symbols' use.

    Args:
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        vocabulary_size: The channel, as a module passes it.
        beam: B, the number of messages that the search keeps.

    Examples:
        >>> model = vcc.CommunicationModule(
        ...     channel=vcc.Messages(16, 2),
        ...     likelihood="squared_error",
        ...     teacher=vcc.BeamTeacher,
        ...     learner=vcc.AdditiveLearner,
        ...     hypothesis_shape=[8],
        ... )
        >>> model.teach(torch.zeros(5, 8)).mode.shape
        torch.Size([5, 2])
    """

    channel: Any
    potentials: Tensor  # ε log u, [L, K]
    gap: Tensor  # the usual nats between the two best messages, which is the scale of a step of the potentials

    def __init__(self, dimension: Dimension, vocabulary_size: int, beam: int = 8) -> None:
        super().__init__()
        # Not as a submodule, since the channel holds the teacher.
        vars(self)["channel"] = data = format_of(vocabulary_size)
        if not data.length:
            raise InputError("a BeamTeacher needs messages: give model.channel as Messages, even for a length of 1")
        require_positive("model.teacher.beam", beam)
        require_at_most("model.teacher.beam", beam, _WIDEST_BEAM)
        require_at_most("under a BeamTeacher, the length × the vocabulary_size", data.length * data.size, _MOST_VECTORS)
        self.beam = beam
        self.register_buffer("potentials", torch.zeros(data.length, data.size))
        self.register_buffer("gap", torch.ones(()))

    @torch.no_grad()
    def forward(self, context: Tensor) -> Beam:
        """q(d|h) for hypotheses [N, ...] in the learner's units."""
        return self.choice(*self.search(context.flatten(1), self.beam))

    def choice(self, messages: Tensor, costs: Tensor) -> Beam:
        """q(d|h) over `messages` [B, N, L] with the `costs` [B, N] of `search`."""
        return Beam(messages, (costs.amin(0) - costs) / max(self.channel.objective.epsilon, _SMALLEST_EPSILON))

    def search(self, rows: Tensor, width: int, *, is_corrected: bool = True) -> tuple[Tensor, Tensor]:
        """Up to `width` messages [B, N, L] for `rows` [N, D], and their costs -log p(h|d) - ε log μ(d) u(d), [B, N].

        The search sees the learner's sum alone. If it `is_corrected`, the costs are then those of the whole learner.
        """
        learner, objective, prior = self.channel.learner, self.channel.objective, self.channel.prior
        books, potentials = learner.codebooks, self.potentials * bool(objective.delta)
        variance = (learner.likelihood.spread_gain * learner.tied_spread).exp() + learner.variance_floor

        def added_costs(prefix: Tensor) -> Tensor:
            # With the products between the vectors, a step does not touch the D coordinates for each of the beam.
            own, at = books[prefix.shape[-1]] / variance, prefix.shape[-1]
            costs = torch.addmm((own * books[at]).sum(1) / 2 - potentials[at], rows, own.T, alpha=-1).unsqueeze(1)
            costs = costs - max(objective.epsilon, _SMALLEST_EPSILON) * prior.after(prefix)
            if not at:
                return costs
            products = sum_of_rows(books[:at].flatten(0, 1) @ own.T, prefix.flatten(0, 1))
            return products.unflatten(0, prefix.shape[:2]).add_(costs)

        with torch.autocast(rows.device.type, enabled=False):
            messages, costs = beam_search(added_costs, rows, len(books), width)
            messages = messages * prior.is_spoken(messages)
            if is_corrected and learner.correction:
                sums = sum_of_rows(books.flatten(0, 1), messages.flatten(0, 1)).unflatten(0, messages.shape[:2])
                correction = learner.correction(sums)
                costs = costs + (correction * (sums - rows + correction / 2)).sum(-1) / variance
        return messages, costs

    @torch.no_grad()
    def balance(self, use: Tensor, step: float) -> None:
        """Move the potentials towards -δ log(f/μ), where f is each position's `use` [L, K] of the symbols."""
        delta, size = self.channel.objective.delta, step * (self.gap + self.channel.objective.epsilon)
        wanted = (-self.potentials / delta).clamp_max(3).exp()
        self.potentials += (wanted - use / self.channel.prior().exp()).clamp(-2, 2) * size / (1 + 3 * size / delta)

    def potential_of(self, messages: Tensor) -> Tensor:
        """ε log u [...] of `messages` [..., L]."""
        return of_symbols(self.potentials, messages).sum(-1)


def beam_search(
    added_costs: Callable[[Tensor], Tensor], rows: Tensor, length: int, width: int
) -> tuple[Tensor, Tensor]:
    """Up to `width` cheap messages [B, N, L] for each of N `rows`, and their costs [B, N], the cheapest first.

    `added_costs(prefixes [N, B, l])` gives what each next symbol would add, [N, B, K].
    """
    messages, costs = rows.new_zeros(rows.shape[0], 1, 0, dtype=torch.long), torch.zeros_like(rows[:, :1])
    for _ in range(length):
        longer = added_costs(messages) + costs.unsqueeze(-1)
        size = longer.shape[-1]
        costs, places = longer.flatten(1).topk(min(width, longer.shape[1] * size), largest=False)
        kept = messages.gather(1, (places // size).unsqueeze(-1).expand(-1, -1, messages.shape[-1]))
        messages = torch.cat([kept, (places % size).unsqueeze(-1)], -1)
    return messages.transpose(0, 1), costs.T
