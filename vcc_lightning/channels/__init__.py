"""Channels: one class for each kind of datum, which joins the two agents and computes the objective's terms."""

from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.channels.vectors import Vectors

__all__ = ["Channel", "Messages", "Symbols", "Vectors"]
