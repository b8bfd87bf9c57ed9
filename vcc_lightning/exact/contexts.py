"""Checking the arguments of `rsa` that are mappings by context, and stacking them into one batch."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.exact.conversion import (
    FINITE,
    LOG_WEIGHT,
    WEIGHT,
    LabelledMatrix,
    Rule,
    as_lexicon,
    as_matrix,
    as_prior,
    as_setting,
    entry_name,
    is_mapping,
    matched_by_label,
    require_room,
    require_same_labels,
)
from vcc_lightning.exact.observations import ObservationTables, as_observations
from vcc_lightning.exact.problem import SolverInput, safe_log
from vcc_lightning.exact.speech_acts import Contexts, Observations


def as_contexts(
    lexicons: Mapping[Hashable, Any],
    options: Mapping[str, Any],
    vectors: dict[str, Any],
    settings: dict[str, Any],
    observations: Any,
    log: bool,
) -> tuple[SolverInput, Contexts]:
    """Check `lexicons` and the four `options`. Returns the arguments that all contexts share, and the contexts."""
    if not lexicons:
        raise InputError("lexicon is empty: it needs a context")
    names = list(lexicons)
    given = {option: _by_context(option, values, names) for option, values in options.items()}
    stack = _stack_lexicons(lexicons, LOG_WEIGHT).from_logs() if log else _stack_lexicons(lexicons, WEIGHT)
    if bool((empty := stack.values.amax((-2, -1)).reshape(-1, len(names)).amin(0) == 0).any()):
        raise InputError(f"{entry_name('lexicon', empty, [names])} is all zeros")
    # Each part, with the number of its dimensions that are no batch.
    parts = {
        "lexicon": (stack.values if stack.logs is None else stack.logs, 3),
        "context_prior": (_context_prior(given["context_prior"], names), 1),
    }
    if given["informativity"]:
        parts["informativity"] = _numbers("informativity", given["informativity"], names), 1
    if given["utility"]:
        nothing = torch.zeros(stack.values.shape[-2:], dtype=torch.float64, device="cpu")
        tables = {name: _utility(name, table, lexicons[name], stack) for name, table in given["utility"].items()}
        parts["utility"] = _stacked("utility", [tables.get(name, nothing) for name in names], 2), 3
    seen = None if observations is None else as_observations(observations, stack, names)
    parts |= {"observations": (seen.chances, 3)} if seen else {}
    batches = {option: values.shape[: values.ndim - own] for option, (values, own) in parts.items()}
    arguments = (*lexicons.values(), *(value for option in given.values() for value in option.values()))
    arguments += tuple(observations.values()) if is_mapping(observations) else (observations,)
    shared = replace(
        stack,
        values=stack.values.detach().amax(-3),
        logs=None,
        device=next((argument.device for argument in arguments if isinstance(argument, Tensor)), None),
    )
    problem = SolverInput.of("lexicon", shared, vectors, settings, batches)
    require_room(problem.matrix.numel() * len(names), "the contexts")
    batch = {option: problem.converter.to_batch(*part) for option, part in parts.items()}
    questions = None
    if given["question"]:
        codes = np.tile(np.arange(len(stack.hypotheses)), (len(names), 1))
        for position, name in enumerate(names):
            if name in given["question"]:
                codes[position] = _question(name, given["question"][name], lexicons[name], stack)
        questions = torch.from_numpy(codes).to(problem.matrix.device).expand(len(problem.matrix), -1, -1)
    log_prior = safe_log(batch["context_prior"]).log_softmax(1)
    log_lexicons = batch["lexicon"] if log else safe_log(batch["lexicon"], has_zeros=not stack.extremes[0])
    contexts = Contexts(log_lexicons, log_prior, questions, batch.get("informativity"), batch.get("utility"))
    return problem.over_contexts(names), _with_observations(contexts, problem, seen)


def as_one_context(
    lexicon: Any, vectors: dict[str, Any], settings: dict[str, Any], observations: Any
) -> tuple[SolverInput, Contexts]:
    """Check a plain `lexicon` with its `observations`. Returns the same as `as_contexts`, for one unnamed context."""
    matrix = lexicon if isinstance(lexicon, LabelledMatrix) else as_lexicon("lexicon", lexicon, False)
    seen = as_observations(observations, matrix, ())
    matrix = replace(
        matrix, device=matrix.device or (observations.device if isinstance(observations, Tensor) else None)
    )
    problem = SolverInput.of(
        "lexicon", matrix, vectors, settings, {"observations": seen.chances.shape[:-3]}
    ).over_contexts(())
    contexts = Contexts(problem.logs.unsqueeze(1), problem.matrix.new_zeros(len(problem.matrix), 1))
    return problem, _with_observations(contexts, problem, seen)


def _with_observations(contexts: Contexts, problem: SolverInput, seen: ObservationTables | None) -> Contexts:
    if seen is None:
        return contexts
    problem.converter.notes.extend(seen.notes)
    chances = problem.converter.to_batch(seen.chances, 3)
    return replace(contexts, observations=Observations.of(chances, problem.vectors["hypothesis_prior"], seen.labels))


def _by_context(option: str, given: Any, names: Sequence[Hashable]) -> dict[Hashable, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping | pd.Series):
        raise InputError(f"{option} must be a mapping by context, as in {{{names[0]!r}: ...}}")
    known = set(names)
    if unknown := [name for name, _ in given.items() if name not in known]:
        raise InputError(
            f"{option} has the unknown context {format_labels(unknown)}; the contexts are {format_labels(names)}"
        )
    return dict(given.items())


def _stack_lexicons(lexicons: Mapping[Hashable, Any], rule: Rule) -> LabelledMatrix:
    """All lexicons as one matrix [..., Z, K, N], in the order of the first one's labels."""
    if all(type(lexicon) is np.ndarray for lexicon in lexicons.values()):
        # One check serves thousands. If it fails, the checks below name the context.
        with suppress(ValueError):
            return as_matrix("lexicon", np.stack(list(lexicons.values()), -3), rule)
    members = {f"lexicon[{name!r}]": given for name, given in lexicons.items()}
    matrices = {name: as_matrix(name, given, rule) for name, given in members.items()}
    first_name, first = next(iter(matrices.items()))
    for name, matrix in matrices.items():
        if (matrix.axes is None) != (first.axes is None):
            raise InputError(f"only one of {first_name} and {name} is a DataFrame")
    values = _stacked("lexicon", [_aligned(name, matrix, first_name, first) for name, matrix in matrices.items()], 2)
    lowest, highest = zip(*(matrix.extremes for matrix in matrices.values()), strict=True)
    return replace(first, values=values, extremes=(min(lowest), max(highest)))


def _aligned(name: str, matrix: LabelledMatrix, first_name: str, first: LabelledMatrix) -> Tensor:
    """The values of `matrix`, with its rows and columns in the order of `first` if both have labels."""
    if matrix.axes is None or first.axes is None:
        shape, wanted = (" × ".join(map(str, each.values.shape[-2:])) for each in (matrix, first))
        if shape != wanted:
            raise InputError(f"{name} is {shape}, but {first_name} is {wanted}: all contexts need the same labels")
        return matrix.values
    require_same_labels(first_name, first.axes, name, matrix.axes)
    rows, columns = (own.get_indexer(side) for own, side in zip(matrix.axes, first.axes, strict=True))
    return matrix.values[..., rows, :][..., columns]


def _stacked(option: str, members: list[Tensor], own_dimensions: int) -> Tensor:
    """`members`, broadcast and stacked just before their own dimensions."""
    device = next((member.device for member in members if not member.is_cpu), members[0].device)
    try:
        members = list(torch.broadcast_tensors(*members))
    except RuntimeError:
        shapes = dict.fromkeys(tuple(member.shape[: member.ndim - own_dimensions]) for member in members)
        raise InputError(f"the batch shapes in {option} do not broadcast: {format_labels(list(shapes))}") from None
    return torch.stack([member.to(device) for member in members], -1 - own_dimensions)


def _numbers(option: str, given: Mapping[Hashable, Any], names: Sequence[Hashable]) -> Tensor:
    """A number for each context, [..., Z]. A context that is left out has 1."""
    values = [given.get(name, 1.0) for name in names]
    if all(isinstance(value, int | float) and WEIGHT.allows(value) for value in given.values()):
        return torch.from_numpy(np.array(values, dtype=np.float64))
    members = [as_setting(f"{option}[{name!r}]", value, WEIGHT) for name, value in zip(names, values, strict=True)]
    return _stacked(option, members, 0)


def _context_prior(given: Mapping[Hashable, Any], names: Sequence[Hashable]) -> Tensor:
    return as_prior("context_prior", _numbers("context_prior", given, names), names, "context")


def _utility(name: Hashable, table: Any, lexicon: Any, stack: LabelledMatrix) -> Tensor:
    """One context's utilities [..., K, N]. Without labels they are in the order of that context's `lexicon`."""
    matrix = as_matrix(f"utility[{name!r}]", table, FINITE)
    if matrix.axes is None and isinstance(lexicon, pd.DataFrame) and matrix.values.shape[-2:] == lexicon.shape:
        matrix = replace(matrix, axes=(lexicon.index, lexicon.columns))
    return _aligned(f"utility[{name!r}]", matrix, "the lexicon", stack)


def _question(name: Hashable, labels: Any, lexicon: Any, stack: LabelledMatrix) -> np.ndarray:
    """One context's labels as numbers [N]. A list is in the order of that context's `lexicon`."""
    argument, count = f"question[{name!r}]", len(stack.hypotheses)
    if isinstance(labels, Mapping | pd.Series):
        pairs = list(labels.items())
    else:
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        if not isinstance(labels, list | tuple | range) or len(labels) != count:
            got = len(labels) if isinstance(labels, list | tuple | range) else repr(labels)
            raise InputError(f"{argument} needs {count} labels, one for each hypothesis; got {got}")
        pairs = list(
            zip(lexicon.columns if isinstance(lexicon, pd.DataFrame) else stack.hypotheses, labels, strict=True)
        )
    labels = matched_by_label(argument, pairs, stack.hypotheses, "hypothesis")
    codes = pd.factorize(pd.Series([tuple(label) if isinstance(label, list) else label for label in labels]))[0]
    if codes.min() < 0:
        raise InputError(f"{argument} has no label for the hypothesis {stack.hypotheses[codes.argmin()]!r}")
    return codes
