"""Parameters that differ between people: log θ is normal, or θ itself if its range has negative values.

A person's likelihood is an integral over θ, on nodes that all people share. They are evenly spaced, since
Gauss–Hermite's lie too far apart for the narrow posterior of a person with many trials. The result is a ChoiceModel
whose cells are the participants, so the search, the intervals and the folds are those of any other model.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.calibration.estimates import likelihood_ratio_interval
from vcc_lightning.calibration.groups import fit_from_starts
from vcc_lightning.calibration.likelihood import ChoiceModel
from vcc_lightning.calibration.optimize import Fit, Profile
from vcc_lightning.calibration.parameters import Parameter, ParameterSpace, Spread

_FIRST_NODES, _MOST_NODES = {1: 25, 2: 13}, 2_500
_WIDEST = 4.8  # in standard deviations
_POPULATION_NODES, _WIDENING = 7, 1.75
_STEADY_NATS, _FIRST_SPREADS = 0.02, (0.3, 2.0)


@dataclass(frozen=True)
class RandomEffects:
    base: ChoiceModel
    varied: list[Parameter]
    counts: Tensor  # each participant's, [people, C]
    side: int  # the number of nodes along each varied parameter

    @staticmethod
    def fitted(
        base: ChoiceModel, names: list[str], counts: Tensor, shared: Tensor
    ) -> tuple["RandomEffects", ChoiceModel, Fit]:
        """Fit from the `shared` estimate [P]. The nodes double until the likelihood stays put."""
        effects = RandomEffects(
            base, [own for own in base.space.parameters if own.name in names], counts, _FIRST_NODES[len(names)]
        )
        inside = shared.clamp(0.02 * base.space.upper, 0.98 * base.space.upper)
        starts = torch.stack([torch.cat([inside, inside.new_full([len(names)], own)]) for own in _FIRST_SPREADS])
        people = counts.new_ones(len(counts))
        while True:
            (model, fit), finer = fit_from_starts(effects.model(), people, counts[:0, :0], starts), effects.finer()
            is_steady = (
                abs(float(finer.model().log_probs(fit.point[None])[0].sum()) - fit.log_likelihood) < _STEADY_NATS
            )
            if is_steady or finer.side ** len(names) > _MOST_NODES:
                return effects, model, replace(fit, converged=fit.converged and is_steady)
            effects, starts = finer, fit.point[None]

    def finer(self) -> "RandomEffects":
        return replace(self, side=2 * self.side - 1)

    def model(self) -> ChoiceModel:
        def log_probs(values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            logs, converged, log_weights, _ = self.at_nodes(self.base, values)
            return (logs @ self.counts.T + log_weights[:, None]).logsumexp(1), converged.all(1)

        scales = [(own.most / 3) ** 2 if own.signed else 1 for own in self.varied]
        spreads = [
            Spread(f"{own.name}_sd", 0.0, 0.05 * scale, 9 * scale, 5)
            for own, scale in zip(self.varied, scales, strict=True)
        ]
        space = ParameterSpace((*self.base.space.parameters, *spreads), self.base.space.fixed, 50)
        return ChoiceModel(log_probs, space, max(self.base.chunk_size // self.side ** len(self.varied), 1))

    def at_nodes(
        self, base: ChoiceModel, values: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """The result of `base` at Q nodes, [M, Q, C] and [M, Q], with the nodes' log-weights [Q] and values [M, Q]."""
        line = torch.linspace(-_WIDEST, _WIDEST, self.side, dtype=torch.float64)
        nodes = torch.cartesian_prod(*[line] * len(self.varied)).view(-1, len(self.varied))
        values = {name: own.expand(-1, len(nodes)) for name, own in values.items()}
        for own, node in zip(self.varied, nodes.T, strict=True):
            shift = values.pop(f"{own.name}_sd") * node
            drawn = values[own.name] + shift if own.signed else values[own.name] * shift.exp()
            values[own.name] = drawn.clamp(own.value(0), own.value(own.upper))
        chunks = zip(*(own.reshape(-1, 1).split(base.chunk_size) for own in values.values()), strict=True)
        logs, converged = (
            torch.cat(own).unflatten(0, (-1, len(nodes)))
            for own in zip(*(base.function(dict(zip(values, own, strict=True))) for own in chunks), strict=True)
        )
        return logs, converged, (-nodes.square().sum(1) / 2).log_softmax(0), values

    def posteriors(self, space: ParameterSpace, fit: Fit) -> dict[str, np.ndarray]:
        """Each participant's posterior mean and 95% interval [people], under the `fit` of the model with that `space`.

        They average over the population's median and spread, with flat priors. With those two held at their estimates,
        a spread of 0 would shrink every interval to a point.
        """
        best, effects = space.values(fit.point[None]), self.finer() if len(self.varied) == 1 else self
        columns: dict[str, np.ndarray] = {}
        tried = {
            own.name: _plausible_values(own, float(point), profile)
            for own, point, profile in zip(space.parameters, fit.point, fit.profiles, strict=True)
        }
        for name in (own.name for own in self.varied):
            places, shares = [], []
            for median, spread in torch.cartesian_prod(tried[name], tried[f"{name}_sd"]).view(-1, 2, 1, 1):
                logs, _, log_weights, nodes = effects.at_nodes(self.base, best | {name: median, f"{name}_sd": spread})
                joint = logs[0] @ self.counts.T + log_weights[:, None]  # [Q, people]
                weights = joint.softmax(0) * (joint.logsumexp(0).sum() - fit.log_likelihood).exp()
                distinct, inverse = nodes[name][0].unique(return_inverse=True)
                places.append(distinct)
                shares.append(weights.new_zeros(len(distinct), len(self.counts)).index_add(0, inverse, weights))
            values, order = torch.cat(places).sort()
            weights = torch.cat(shares)[order] / torch.cat(shares).sum(0)
            low, high = np.transpose(
                [np.interp((0.025, 0.975), own, values) for own in (weights.cumsum(0) - weights / 2).T]
            )
            columns |= {name: (values @ weights).numpy(), f"{name}_low": low, f"{name}_high": high}
        return columns


def _plausible_values(parameter: Parameter, estimate: float, profile: Profile) -> Tensor:
    """Evenly spaced values over a range that is wider than the parameter's 95% interval."""
    ends = (estimate + _WIDENING * (end - estimate) for end in likelihood_ratio_interval(profile))
    low, high = (parameter.value(max(end, 0)) for end in ends)
    return low + (high - low) * (torch.arange(_POPULATION_NODES, dtype=torch.float64) + 0.5) / _POPULATION_NODES
