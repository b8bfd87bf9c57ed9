"""Giving every row a message of its own, by a least-cost matching between the rows and their likeliest messages."""

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor
from torch.nn.functional import one_hot

from vcc_lightning.agents.additive import BeamTeacher, beam_search
from vcc_lightning.agents.sequences import Autoregressive
from vcc_lightning.channels.estimators import is_independent
from vcc_lightning.channels.messages import Messages
from vcc_lightning.errors import InputError, RunError

_FIRST_WIDTH, _GROWTH = 16, 4
_SEARCH_ENTRIES, _MOST_OPTIONS = 10_000_000, 30_000_000
# Among more rows than this, one whose message no other row wants always keeps that message.
_MOST_FREE_ROWS = 20_000


def message_ids(messages: Tensor) -> np.ndarray:
    """A number [N] for each of `messages` [N, L], which is the same for equal messages."""
    return pd.DataFrame(messages.numpy()).groupby(list(range(messages.shape[1])), sort=False).ngroup().to_numpy()


def are_shared(messages: Tensor) -> Tensor:
    """Whether another row has the same message, [N], for `messages` [N, L]."""
    ids = message_ids(messages)
    return torch.from_numpy(np.bincount(ids)[ids] > 1)


def movable_rows(channel: Messages, messages: Tensor) -> Tensor:
    """The positions of the rows that `unique_messages` may give another message."""
    if len(messages) > channel.count:
        raise InputError(f"{len(messages):,} rows cannot each have their own of only {channel.count:,} messages")
    shared = are_shared(messages)
    return (shared | (bool(shared.any()) and len(messages) <= _MOST_FREE_ROWS)).nonzero()[:, 0]


@torch.no_grad()
def unique_messages(channel: Messages, messages: Tensor, movable: Tensor, rows: Tensor) -> Tensor:
    """`messages` [N, L], changed so that no two are equal. `rows` [M, D] are the hypotheses at the `movable` positions.

    Each round matches the rows with the options found so far, and widens the search for those that are left over.
    """
    fixed = messages[~torch.isin(torch.arange(len(messages)), movable)]
    owners, options, costs = torch.arange(len(rows)), messages[movable], torch.zeros(len(rows), dtype=torch.float64)
    left, width = owners, _FIRST_WIDTH
    while len(left):
        if len(options) + len(left) * min(width, channel.count) > _MOST_OPTIONS:
            raise RunError(f"{len(left):,} rows find no free message near their own: use more or longer messages")
        for part in left.split(max(_SEARCH_ENTRIES // (width * (channel.size + channel.learner_entries)), 1)):
            found, added = _options(channel, rows[part], messages[movable[part]], width)
            is_valid = added.isfinite()
            owners = torch.cat([owners, part.expand_as(added)[is_valid]])
            options, costs = torch.cat([options, found[is_valid]]), torch.cat([costs, added[is_valid]])
        chosen = _match(owners.numpy(), message_ids(torch.cat([fixed, options])), len(fixed), costs.numpy())
        left, width = torch.from_numpy(np.flatnonzero(chosen < 0)), width * _GROWTH
    return messages.index_copy(0, movable, options[chosen]) if len(movable) else messages


def _options(channel: Messages, rows: Tensor, first: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Up to `width` messages [B, N, L] for `rows` [N, D], and the loss [B, N] that each adds to the `first` [N, L]."""
    rows, first, prior = rows.to(channel.standardizer.centre.device), first.to(channel.anchor.device), channel.prior
    if isinstance(channel.teacher, BeamTeacher):
        found, searched = channel.teacher.search(channel.standardized(rows), width, is_corrected=False)
    else:
        choice = channel.teach(rows)
        if isinstance(choice, Autoregressive):
            scores = choice.unroll(lambda position, _: first[:, position])[1]
        else:
            scores = choice.base_dist.logits if is_independent(choice) else one_hot(first, channel.size).float()  # type: ignore[attr-defined]

        def added_costs(prefix: Tensor) -> Tensor:
            costs = -scores[:, None, prefix.shape[-1]].clamp_min(-1e3)
            return costs.where(prior.after(prefix) > -1e29, torch.inf) if prior.has_end else costs

        found, searched = beam_search(added_costs, scores[:, 0], channel.length, width)
        found = found * prior.is_spoken(found)
    both = torch.cat([first[None], found])
    # In a game a row's loss depends on the other rows, so the teacher's own preference stands in for that loss.
    fits = channel.log_learner_of(rows, both) if channel.likelihood.has_density else channel.teach(rows).log_prob(both)
    losses = (-fits.clamp_min(-1e9) - channel.objective.epsilon * channel.log_prior_of(both)).cpu().double()
    return found.cpu(), (losses[1:] - losses[0]).clamp_min(1e-6).where(searched.cpu() < 1e20, torch.inf)


def _match(owners: np.ndarray, ids: np.ndarray, fixed: int, costs: np.ndarray) -> np.ndarray:
    """The option that each row gets, or -1. `ids` are those of the `fixed` messages, and then those of the options."""
    edges = pd.DataFrame({"row": owners, "id": ids[fixed:], "cost": costs})
    edges = edges[~np.isin(ids[fixed:], ids[:fixed])].drop_duplicates(["row", "id"])
    edges["id"], count = pd.factorize(edges["id"])[0], owners.max() + 1
    # Each row may also go without a message, at a cost above all others. No cost may be 0, which means no edge.
    spare = pd.DataFrame({"row": range(count), "id": len(edges) + np.arange(count), "cost": 4 * costs.max() + 1})
    both = pd.concat([edges, spare])
    # On whole numbers the solver is sure to end.
    weights = np.ceil(both["cost"] / both["cost"].max() * 1e9) + 1
    matched = min_weight_full_bipartite_matching(
        csr_array((weights, (both["row"].astype("int32"), both["id"].astype("int32"))))
    )[1]
    chosen, taken = np.full(count, -1), edges[matched[edges["row"]] == edges["id"]]
    chosen[taken["row"]] = taken.index
    return chosen
