"""A trained pair as a codec: hypotheses to their likeliest data and back, and both ways as programs for torch alone."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from vcc_lightning._utils.files import atomic_write, recorded_files, require_own_files, write_json
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.unique import movable_rows, unique_messages
from vcc_lightning.datamodules.hypotheses import numbered_coordinates
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.modules.queries import as_tensor, given_rows, heard_data
from vcc_lightning.tables import attributes
from vcc_lightning.tables.images import Images, loaded

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

_PART_ENTRIES, _FAR_OFFSET = 4_000_000, 100
_ENCODER, _DECODER, _VALUES = "encoder.pt2", "decoder.pt2", "attribute_values.json"


@torch.no_grad()
def encode(module: "CommunicationModule", hypotheses: Any, *, unique: bool) -> Tensor:
    module.require_built()
    channel = module.channel
    if unique and not isinstance(channel, Messages):
        raise InputError(f"unique codes need messages, and this model has {channel.meaning}")
    if not isinstance(hypotheses, Images) and not hasattr(hypotheses, "ndim"):
        hypotheses = (
            np.array(hypotheses, dtype=object)
            if module.attribute_values
            else as_tensor(hypotheses, "hypotheses", np.float64)
        )
    table, size = getattr(hypotheses, "iloc", hypotheses), max(_PART_ENTRIES // channel.dimension, 2)
    is_whole = not isinstance(hypotheses, Images) and (hypotheses.ndim < 2 or len(hypotheses) <= size)

    def rows_at(places: Any) -> Tensor:
        part = hypotheses if is_whole else table[places]
        try:
            rows = given_rows(module, loaded(part), for_teacher=True)
        except InputError as error:
            if not getattr(places, "start", 0):
                raise
            raise InputError(f"counting from row {places.start:,}, {error}") from error
        return rows[places] if is_whole else rows

    with eval_mode(channel):
        parts = [slice(None)] if is_whole else [slice(first, first + size) for first in range(0, len(hypotheses), size)]
        data = torch.cat([channel.likeliest_data(rows_at(part)).cpu() for part in parts])
        if unique and isinstance(channel, Messages) and len(movable := movable_rows(channel, data)):
            return unique_messages(channel, data, movable, rows_at(movable.numpy()))
    return data


@torch.no_grad()
def decode(module: "CommunicationModule", data: Any) -> Any:
    heard, channel = heard_data(module, data), module.channel
    if not module.likelihood.has_density:
        raise InputError("under the likelihood contrastive the learner only picks among candidates: use infer")
    with eval_mode(channel):
        parts = heard.split(max(_PART_ENTRIES // channel.learner_entries, 1))
        decoded = torch.cat([channel.recovered(part).to(_decoded_dtype(channel)).cpu() for part in parts])
    if values := module.attribute_values:
        return attributes.decode(decoded.numpy(), values, module.coordinates or numbered_coordinates(len(values)))
    return decoded


def _decoded_dtype(channel: Channel) -> torch.dtype:
    """The networks' precision, unless the data have so large an offset that float32 would cost digits."""
    is_far = (channel.standardizer.centre.abs() > _FAR_OFFSET * channel.standardizer.scale).any()
    return torch.long if channel.likelihood.value_counts else torch.float64 if is_far else channel.anchor.dtype


class _Program(nn.Module):
    """A function as a module. An export then holds only the tensors that the function uses."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def export(module: "CommunicationModule", folder: str | os.PathLike[str]) -> None:
    module.require_built()
    channel, likelihood, folder = module.channel, module.likelihood, Path(folder).expanduser()
    names = [_ENCODER, _DECODER, *[_VALUES] * bool(module.attribute_values)]
    require_own_files(folder, names, [])
    device, dtype = channel.anchor.device, _decoded_dtype(channel)
    seen, candidates = (
        torch.zeros(5, *shape, device=device) for shape in (channel.observation_shape or channel.shape, channel.shape)
    )

    def decoder(data: Tensor, *candidates: Tensor) -> Tensor:
        data = data.to(channel.anchor.dtype) if channel.is_continuous else data.long()
        if candidates:
            return likelihood.scores(channel.learner, data, channel.standardized(candidates[0].flatten(1))).softmax(1)  # type: ignore[attr-defined]
        return channel.recovered(data).to(dtype)

    with eval_mode(channel), torch.no_grad():
        programs = {
            _ENCODER: _exported("teacher", lambda rows: channel.likeliest(rows.flatten(1)), seen),
            _DECODER: _exported("learner", decoder, channel.some_data(), *[candidates] * (not likelihood.has_density)),
        }
    with recorded_files(folder, names):
        for name, content in programs.items():
            with atomic_write(folder / name) as file:
                file.write(content)
        if module.attribute_values:
            columns = module.coordinates or numbered_coordinates(channel.dimension)
            write_json(dict(zip(columns, module.attribute_values, strict=True)), folder / _VALUES)


def _exported(role: str, function: Callable[..., Tensor], *inputs: Tensor) -> bytes:
    """The content of a .pt2 file for `function`, whose `inputs` may have any number of rows and any dtype."""
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    # A distribution's check of its arguments branches on their values, which an export cannot do.
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        program = torch.export.export(_Program(function), inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # torch.export has many kinds of error.
        raise RunError(f"torch.export cannot trace the {role}: {str(error).strip().splitlines()[0]}") from error
    finally:
        Distribution.set_default_validate_args(validates)
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    program.graph_module.recompile()
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()
