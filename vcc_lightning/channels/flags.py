"""The module's shorthand arguments, such as `vocabulary_size` and `message_length`, as a channel."""

from collections.abc import Mapping
from typing import Any, get_args

from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.messages import Estimator, Messages
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.channels.vectors import Vectors
from vcc_lightning.errors import InputError, require_one_of

USUAL_VOCABULARY = 10
# Each shorthand argument, with the value that it has when it is not given.
CHANNEL_FLAGS = {
    "message_length": None,
    "vocabulary_size": None,
    "data_prior": None,
    "learn_data_prior": False,
    "data_dimension": None,
    "estimator": "auto",
}


def channel_from_flags(settings: Mapping[str, Any], channel: Channel | None = None) -> Channel:
    """The channel that the module's `settings` ask for. If a `channel` is given too, they must ask for nothing."""
    given = {name: settings[name] for name, unset in CHANNEL_FLAGS.items() if settings.get(name, unset) != unset}
    if channel is not None:
        if given:
            raise InputError(f"model.{next(iter(given))} is short for a channel: give it or model.channel, not both")
        return channel
    require_one_of("model.estimator", estimator := given.pop("estimator", "auto"), get_args(Estimator))
    size, length = given.get("vocabulary_size", USUAL_VOCABULARY), given.get("message_length", 1)
    if "data_dimension" in given:
        vectors = Vectors(given.pop("data_dimension"))
        if given:
            raise InputError(
                f"model.{next(iter(given))} is for symbols, and model.data_dimension makes the data vectors"
            )
        _require_estimator(estimator, "sample")
        return vectors
    if length == 1:
        _require_estimator(estimator, "enumerate")
        return Symbols(size, given.get("data_prior"), given.get("learn_data_prior", False))
    return Messages(size, length, estimator, prior=given.get("data_prior"), learn_prior="learn_data_prior" in given)


def _require_estimator(estimator: str, own: str) -> None:
    if estimator not in ("auto", own):
        raise InputError(f"model.estimator {estimator} needs messages: set model.message_length above 1")
