"""The base class of channels."""

import math
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from vcc_lightning._utils.checks import require_indices
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.float64 import convert_networks
from vcc_lightning._utils.recorded import RecordsArguments
from vcc_lightning.agents.base import Role
from vcc_lightning.agents.formats import DataFormat, draw_symbols
from vcc_lightning.agents.likelihoods import Likelihood
from vcc_lightning.agents.standardizer import Standardizer, reshaped
from vcc_lightning.channels.estimates import Estimates, LogProbs
from vcc_lightning.classical.gaussians import is_round
from vcc_lightning.errors import InputError
from vcc_lightning.language import language_metrics, topographic_similarity
from vcc_lightning.marginals import log_densities
from vcc_lightning.objective import Objective, entropy

SILENT_NATS, UNLIMITED = 0.01, 10**18
# Scoring holds about so many numbers at once.
_SCORED_ENTRIES = 30_000_000
_CONVOLUTION_ENTRIES_PER_PIXEL, _MEAN_SAMPLES = 32, 256


class Channel(DataFormat, RecordsArguments, nn.Module):
    """The base class of kinds of datum. Give an instance of a subclass as `channel`.

    The defaults are for a teacher that picks one of `size` symbols, under a uniform μ. A subclass overrides what
    differs: `distribution` and `teacher_outputs` for what the teacher says, `transition_matrix` for the noise on the
    way, and `encode` and `learner_inputs` for what the learner reads.

    Args:
        size: The `vocabulary_size` that agents are built with.

    Examples:
        Here the learner cannot tell symbol 2k from symbol 2k + 1.

        >>> class Blurred(vcc.Channel):
        ...     def encode(self, data):
        ...         return super().encode(data // 2)
        >>> model = vcc.CommunicationModule(channel=Blurred(4), hypothesis_shape=[2])
        >>> torch.equal(model.infer([0]).mean, model.infer([1]).mean)
        True
    """

    training_draws = 0  # of a datum for each hypothesis in a training step. Exact sums need none
    scores_exactly = True  # whether metrics are exact sums
    has_best_response = False  # whether `teach(exact=True)` works
    density: Any  # a Density that stands for f_T, or None. Only a channel that draws its data has it
    objective: Objective  # the module's
    most_sequences = UNLIMITED  # that the set-up and the final score may run the agents on, if those are large
    # `connect` sets these. A row of `hypotheses` is one hypothesis [D], and any distractors, datum and observation.
    teacher: nn.Module
    learner: nn.Module
    likelihood: Likelihood
    standardizer: Standardizer  # for the hypotheses that the learner describes or picks among
    teacher_standardizer: Standardizer  # for the observation, or without one for the hypothesis
    observation_shape: tuple[int, ...] | None
    anchor: Tensor  # empty, with the agents' dtype and device

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.count: Any = size  # the number of data that the teacher can send
        self.register_buffer("anchor", torch.empty(0), persistent=False)

    def forward(self, hypotheses: Tensor, noise: Tensor | None = None) -> Estimates:
        """What the objective needs on `hypotheses` [N, D]. A channel that draws its data does so with `noise`.

        If a subclass overrides this and not `transition_matrix`, nothing else can know what its learner hears.
        Scores that need to know, such as `success` and `accuracy`, are then left out.
        """
        heard = self.log_learner(hypotheses, self.heard_data())
        sums = self.exact_sums(self.log_teacher(hypotheses), self.mean_over_noise(heard))
        return sums._replace(recovery=lambda: self.mean_over_noise(heard.exp()))

    def transition_matrix(self) -> Tensor | None:
        """The chance [K, H] that the learner hears each of H symbols, for each symbol sent. None means no noise."""
        return None

    def heard_data(self) -> Tensor:
        """Every datum that the learner can hear."""
        matrix = self.transition_matrix()
        return self.all_data() if matrix is None else torch.arange(matrix.shape[1], device=self.anchor.device)

    def mean_over_noise(self, values: Tensor) -> Tensor:
        """The mean [K, N] for each datum sent, of `values` [H, N] for each datum heard."""
        if (matrix := self.transition_matrix()) is None:
            return values
        with torch.autocast(values.device.type, enabled=False):
            return matrix.to(values, non_blocking=True) @ values

    def transmit(self, data: Tensor, noise: Tensor) -> Tensor:
        """The data [S, N, ...] that the learner hears if the teacher sends `data`, by `noise` [N, S, ...]."""
        if (matrix := self.transition_matrix()) is None:
            return data
        return draw_symbols(matrix.to(self.anchor)[data].log(), noise[..., 1].T.to(self.anchor))

    @property
    def has_known_noise(self) -> bool:
        """Whether `transmit` gives what the learner hears. A user's own `forward` may add noise of any kind."""
        methods = type(self).forward, type(self).log_learner
        return all(own.__module__.startswith(f"{__package__}.") for own in methods) or self.has_transition_matrix

    @property
    def has_transition_matrix(self) -> bool:
        return self.transition_matrix() is not None

    def exact_sums(self, log_teacher: Tensor, log_learner: Tensor) -> LogProbs:
        """A result for `forward`, from log q(d|h) and the log p(h|d) that each datum brings, both [K, N]."""
        return LogProbs(log_teacher, log_learner, self.log_data_prior)

    @property
    def log_data_prior(self) -> Tensor:
        """log μ, [K]."""
        return self.anchor.new_full((self.size,), -math.log(self.size))

    def log_prior_of(self, data: Tensor) -> Tensor:
        """log μ [...] of each of `data`."""
        return self.log_data_prior[data]

    def all_data(self) -> Tensor:
        """Every datum that the teacher can send."""
        return torch.arange(self.size, device=self.anchor.device)

    def teach(self, hypotheses: Tensor) -> Distribution:
        """q(d|h) for `hypotheses` [N, D]."""
        return self.teacher(self.teacher_input(hypotheses))

    def log_teacher(self, hypotheses: Tensor) -> Tensor:
        """log q(d|h) of every datum, [K, N]."""
        choice: Any = self.teach(hypotheses)
        return choice.logits.T.to(self.anchor)

    def log_learner(self, hypotheses: Tensor, data: Tensor | None = None) -> Tensor:
        """log p(h|d) [M, N] for each of M `data` that are heard, with each of `hypotheses` [N, D].

        Without `data`, it is the mean over the channel's noise for every datum that can be sent.
        """
        if data is None:
            return self.mean_over_noise(self.log_learner(hypotheses, self.heard_data()))
        rows = self.targets(hypotheses)
        parts = [data] if torch.is_grad_enabled() else data.split(max(_SCORED_ENTRIES // self.learner_entries, 1))
        tables = [self.likelihood.log_prob_table(self.learner, part, rows) for part in parts]
        return self._in_own_units(tables[0] if len(tables) == 1 else torch.cat(tables))

    def log_learner_of(self, hypotheses: Tensor, data: Tensor) -> Tensor:
        """log p(h|d) [S, N] for `hypotheses` [N, D] and the S `data` [S, N, ...] that were drawn for each."""
        data = data.to(self.anchor) if data.is_floating_point() else data
        return self._in_own_units(self.likelihood.log_prob(self.learner, data, self.targets(hypotheses)))

    def noise(self, count: int, draws: int, generator: torch.Generator) -> Tensor:
        """The random numbers [count, draws, ...] from which data are drawn and transmitted.

        They are float32 in any precision, since float64 would give other numbers from the same generator.
        """
        return torch.rand(count, draws, 2, generator=generator, dtype=torch.float32)

    def training_noise(self, count: int, rows: slice, generator: torch.Generator) -> Any:
        """The `noise` of a training step on the agents' device, for some `rows` of a batch of `count`."""
        return self.noise(count, self.training_draws, generator)[rows].to(self.anchor, non_blocking=True)

    def follow_teacher(self, ranks: Ranks) -> None:
        """After a step that drew data, fit the density for f_T to them."""
        if self.density:
            self.density.update(ranks)

    def draw(self, hypotheses: Tensor, noise: Tensor) -> Tensor:
        """The teacher's data [S, N, ...] for `hypotheses` [N, D] and `noise` [N, S, ...]."""
        return draw_symbols(self.log_teacher(hypotheses).T, noise[..., 0].T.to(self.anchor))

    def log_teacher_of(self, choice: Distribution, data: Tensor) -> Tensor:
        """log q(d|h) [M, N] for each of M `data` under the teacher's `choice` for N hypotheses."""
        with torch.autocast(data.device.type, enabled=False):
            return log_densities(choice, data).T.to(self.anchor)

    @property
    def entries_per_pair(self) -> int:
        """About how many numbers `log_teacher_of` computes for one datum with one hypothesis."""
        return 4

    def thinned(self, hypotheses: Tensor) -> tuple[Tensor, Tensor | None]:
        """Fewer rows with the same expectations as `hypotheses` [N, D], and their shares, or None for equal shares."""
        return hypotheses, None

    def predictions(self, hypotheses: Tensor) -> Tensor:
        """The result of `trainer.predict`: q(d|h), [N, K]."""
        choice: Any = self.teach(hypotheses)
        return choice.probs

    def likeliest(self, hypotheses: Tensor) -> Tensor:
        """The likeliest datum [N, ...] for each of `hypotheses` [N, D]."""
        return self.teach(hypotheses).mode

    def checked_data(self, data: Tensor) -> Tensor:
        """The `data` that a user gave to `infer`, as a batch. Raises a ValueError if they are not data."""
        return require_indices(data, "data", self.learner_inputs)

    def some_data(self) -> Tensor:
        """A few data to try the learner on."""
        return self.all_data()[:3]

    def require_choice_fits(self, choice: Distribution) -> None:
        """Refuse the teacher's `choice` unless it is q(d|h) for two hypotheses."""
        if not isinstance(choice, Categorical) or choice.logits.shape != (2, self.size):
            self._refuse_choice(f"a Categorical with logits [N, {self.size}]", choice)

    @property
    def meaning(self) -> str:
        """The settings on which the meaning of the agents' weights depends, in words."""
        return f"a {type(self).__name__} channel of size {self.size}"

    @property
    def capacity(self) -> float:
        """The most nats that a datum can carry."""
        return math.log(self.count)

    def require_trainable(self, sample: Any, epsilon: float) -> None:
        """Refuse hypotheses on which the loss has no minimum. `sample(count)` draws some."""

    def require_bounded(self, estimates: Any, ranks: Ranks, step: int) -> None:
        """Raise if a batch's `estimates` show that the loss is on its way to -∞."""

    @torch.no_grad()
    def language_scores(self, hypotheses: Tensor, labels: Tensor | None, attributes: Tensor | None) -> dict[str, Any]:
        """The `language_metrics` of the likeliest data for `hypotheses` [N, D], with any `labels` and `attributes`."""
        count, has_end = self.affordable(len(hypotheses)), bool(getattr(self, "end_probability", None))
        if attributes is None and self.likelihood.value_counts:
            attributes = hypotheses[:, : self.dimension].cpu().long()
        labels, attributes = (None if own is None else own[:count] for own in (labels, attributes))
        data = self.likeliest_data(hypotheses[:count]).cpu()
        if self.is_continuous:
            return (
                {}
                if attributes is None
                else {
                    "topographic_similarity": topographic_similarity(
                        attributes.numpy(), data.double().numpy(), "euclidean"
                    )
                }
            )
        distance: Any = "l1" if getattr(self, "ordered", False) else None
        return language_metrics(data, attributes, labels, variable_length=has_end, distance=distance)

    @torch.no_grad()
    def is_silent(self, hypotheses: Tensor, nats: float = SILENT_NATS) -> bool:
        """Whether the teacher's data tell less than so many `nats` about `hypotheses` [N, D]."""
        choices = torch.cat([self.log_teacher(part) for part in self.in_parts(hypotheses)], 1).cpu().double()
        return bool(entropy(choices.exp().mean(1).log()) - entropy(choices.T).mean() < nats)

    def cautions(self, hypotheses: Tensor) -> Iterator[str]:
        """Sentences on how the teacher wastes the channel on `hypotheses` [N, D]."""
        if self.count > 1 and self.is_silent(hypotheses):
            yield "The teacher is silent: its data say nothing about the hypothesis."

    def connect(
        self, teacher: nn.Module, learner: nn.Module, likelihood: Likelihood, observation_shape: tuple[int, ...] | None
    ) -> None:
        """Take the agents and the learner's likelihood, with the shape of what the teacher observes, if anything."""
        self.teacher, self.learner, self.likelihood = teacher, learner, likelihood
        self.observation_shape, is_identity = observation_shape, not likelihood.is_standardised
        self.standardizer = Standardizer.of(learner, self.dimension, is_identity=is_identity)
        self.teacher_standardizer = Standardizer.of(
            teacher, math.prod(observation_shape or self.shape), is_identity=is_identity and not observation_shape
        )
        if not [*teacher.parameters(), *learner.parameters()]:
            raise InputError(f"neither {type(teacher).__name__} nor {type(learner).__name__} has parameters to train")
        self._teacher_entries = _activations(teacher, math.prod(observation_shape or self.shape))
        self.learner_entries = (
            _activations(learner, self.dimension)
            + self.learner_inputs
            + 4 * likelihood.output_count(likelihood.dimension)
        )

    @torch.no_grad()
    def require_agents_fit(self) -> None:
        """Refuse agents whose answers have the wrong shape, which broadcasting could turn into a wrong loss."""
        if (matrix := self.transition_matrix()) is not None:
            fits = matrix.ndim == 2 and len(matrix) == self.count and not (self.length or self.is_continuous)
            if not (fits and (matrix >= 0).all() and (matrix.sum(1) - 1).abs().max() < 1e-5):
                raise InputError(
                    f"{type(self).__name__}.transition_matrix is for single symbols, and needs a row of chances that "
                    f"sum to 1 for each of the {self.size}"
                )
        rows = torch.zeros(2, self.dimension + math.prod(self.observation_shape or [0]))
        self.require_choice_fits(self.teach(rows))
        self.likelihood.require_learner_fits(self.learner, self.some_data(), self.standardized(rows))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one hypothesis."""
        return self.likelihood.shape

    @property
    def dimension(self) -> int:
        """D, the number of coordinates of a hypothesis."""
        return math.prod(self.shape)

    @property
    def is_reconstructing(self) -> bool:
        """Whether the learner gives a density over the very thing that the teacher sees. Exact fits assume so."""
        return self.likelihood.has_density and not self.observation_shape

    def fit_units(self, hypotheses: Tensor, roles: Collection[Role]) -> None:
        """Fit the standardizers of the agents in `roles` to a sample of `hypotheses` [N, D]."""
        likelihood, own = self.likelihood, hypotheses[:, : self.dimension]
        # A picture's pixels share a unit, and one scale keeps a spherical Gaussian round.
        isotropic = (len(self.shape) > 1 and not likelihood.has_density) or is_round(likelihood.family)
        for role in roles:
            standardizer = self.teacher_standardizer if role == "teacher" else self.standardizer
            if role == "teacher" and self.observation_shape:
                standardizer.fit(self._seen(hypotheses), isotropic=len(self.observation_shape) > 1, bounded=True)
            elif likelihood.is_standardised and not likelihood.value_counts:
                standardizer.fit(own, isotropic=isotropic, bounded=not likelihood.has_density)

    @property
    def shares_units(self) -> bool:
        """Whether both agents see a hypothesis in the same units."""
        pairs = zip(self.standardizer.buffers(), self.teacher_standardizer.buffers(), strict=True)
        return all(torch.equal(*pair) for pair in pairs)

    def standardized(self, hypotheses: Tensor) -> Tensor:
        """`hypotheses` [N, D] in the learner's units and precision, without any observation."""
        return self.standardizer(hypotheses[:, : self.dimension]).to(self.anchor)

    def targets(self, hypotheses: Tensor) -> Tensor:
        """The `standardized` hypotheses [N, D], or [N, C, D] if each has its own distractors, which then follow it."""
        if not (distractors := self.likelihood.distractors):
            return self.standardized(hypotheses)
        rows = hypotheses[:, : (1 + distractors) * self.dimension].reshape(-1, self.dimension)
        return self.standardized(rows).unflatten(0, (-1, 1 + distractors))

    def given_data(self, hypotheses: Tensor) -> Tensor | None:
        """The datum [N, ...] that each row of `hypotheses` brings with it, or None if they bring none."""
        first = (1 + self.likelihood.distractors) * self.dimension
        data = hypotheses[:, first : hypotheses.shape[1] - math.prod(self.observation_shape or [0])]
        if not data.shape[1]:
            return None
        data = data.to(self.anchor) if self.is_continuous else data.to(self.anchor.device).long()
        return data if self.is_continuous or self.length else data[:, 0]

    def given_loss(self, hypotheses: Tensor, data: Tensor) -> Tensor:
        """-log q(d|h) - log p(h|d) [N] of `hypotheses` with their given `data`."""
        return -self.teach(hypotheses).log_prob(data) - self.log_learner_of(hypotheses, data[None])[0]

    def teacher_input(self, hypotheses: Tensor) -> Tensor:
        """The teacher's input for `hypotheses`, in the teacher's units and shape: the observation, if there is one."""
        seen = self.teacher_standardizer(self._seen(hypotheses)).to(self.anchor)
        return (
            seen.unflatten(1, self.observation_shape) if self.observation_shape else self.likelihood.network_input(seen)
        )

    def belief(self, data: Tensor) -> Distribution:
        """p(h|d) over rows [D], in standardised units."""
        return self.likelihood.belief(self.learner, data)

    def infer(self, data: Tensor) -> Distribution:
        """p(h|d) for a batch of `data`, over hypotheses in their own units and shape."""
        return reshaped(self.standardizer.inverse(self.belief(data)), self.shape)

    def recovered(self, data: Tensor) -> Tensor:
        """The learner's mean [B, ...] for a batch of `data`, in the data's own units. Over attributes, its mode."""
        belief = self.belief(data)
        if self.likelihood.value_counts:
            return belief.mode
        try:
            mean = belief.mean
        except NotImplementedError:
            mean = belief.sample((_MEAN_SAMPLES,)).to(self.anchor).mean(0)
        return self.standardizer.restored(mean).unflatten(1, self.shape)

    def affordable(self, count: int, share: float = 0.02) -> int:
        """`count`, or for large agents at most that `share` of the sequences that scoring may run them on."""
        return min(count, max(int(share * self.most_sequences), 2 * self.likelihood.candidates))

    def whole_games(self, hypotheses: Tensor) -> Tensor:
        """`hypotheses`, without the last rows if those are too few for a game of the contrastive likelihood."""
        return hypotheses[: len(hypotheses) - len(hypotheses) % self.likelihood.candidates]

    def entries_per_hypothesis(self, draws: int) -> int:
        """About how many numbers a step holds for one hypothesis, with so many `draws`, or with exact sums at 0."""
        if draws:
            return (
                self._teacher_entries
                + draws * (self.learner_entries + 4 * self.likelihood.candidates)
                + self._distractor_entries
            )
        pairs = self.count * getattr(self.learner, "components", 1)
        return self._teacher_entries + pairs * (2 * self.likelihood.entries_per_pair + 4) + self._distractor_entries

    def in_parts(self, hypotheses: Tensor, draws: int = 0) -> tuple[Tensor, ...]:
        """`hypotheses` [N, D] in parts of whole games that are small enough to score at once."""
        game = self.likelihood.candidates
        return hypotheses.split(max(_SCORED_ENTRIES // self.entries_per_hypothesis(draws) // game, 1) * game)

    def likeliest_data(self, hypotheses: Tensor) -> Tensor:
        """`likeliest` for any number of `hypotheses` [N, D], which it takes in parts."""
        return torch.cat([self.likeliest(part) for part in self.in_parts(hypotheses, int(not self.scores_exactly))])

    def with_parts(self, parts: Mapping[str, Any]) -> Self:
        """A shallow copy in which `parts`, such as another `learner`, replace those of the same names."""
        view = copy(self)
        view._modules = dict(self._modules)
        for name, part in parts.items():
            setattr(view, name, part)
        return view

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The parameters of the teacher, of the learner and of the rest, such as μ. A shared one is listed once."""
        teacher, learner = dict.fromkeys(self.teacher.parameters()), dict.fromkeys(self.learner.parameters())
        rest = [weight for weight in self.parameters() if weight not in teacher and weight not in learner]
        return [list(teacher), [weight for weight in learner if weight not in teacher], rest]

    def cast(self, dtype: torch.dtype) -> None:
        """Give the networks that precision. The standardizers stay in float64."""
        convert_networks(self, dtype)

    @property
    def _distractor_entries(self) -> int:
        return self.likelihood.distractors * (self.learner_entries + self.dimension)

    def _seen(self, hypotheses: Tensor) -> Tensor:
        return (
            hypotheses[:, -math.prod(self.observation_shape) :]
            if self.observation_shape
            else hypotheses[:, : self.dimension]
        )

    def _in_own_units(self, log_probs: Tensor) -> Tensor:
        return log_probs - self.standardizer.log_volume.to(log_probs) if self.likelihood.has_density else log_probs

    def _refuse_choice(self, wanted: str, choice: Any) -> None:
        raise InputError(f"{type(self.teacher).__name__} must return {wanted}; got {choice!r:.80}")


def _activations(network: nn.Module, pixels: int) -> int:
    """About how many activations `network` computes for one input."""
    layers = list(network.modules())
    is_convolutional = any(isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) for layer in layers)
    units = sum(layer.out_features for layer in layers if isinstance(layer, nn.Linear))
    return units + is_convolutional * _CONVOLUTION_ENTRIES_PER_PIXEL * pixels
