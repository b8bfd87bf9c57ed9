"""The table of hypotheses beside the teacher's choices, which `vcc predict` and language.csv hold."""

from typing import Any

import pandas as pd
from torch import Tensor

from vcc_lightning.agents.messages import MessageChannel
from vcc_lightning.errors import RunError
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.tables.attributes import decode


def prediction_table(
    module: CommunicationModule, choices: Tensor, hypotheses: Any, names: list[str] | None, identifiers: pd.DataFrame
) -> pd.DataFrame:
    """A row for each of `hypotheses`: its `identifiers`, its coordinates if they have `names`, and its choice.

    `choices` are those of the module's `predict_step`.
    """
    if not choices.isfinite().all():
        raise RunError("the teacher gives no finite answer for some hypotheses: they are far outside its range")
    if isinstance(module.channel, MessageChannel):
        messages = [" ".join(map(str, message)) for message in choices[:, :-1].long().tolist()]
        parts = [pd.DataFrame({"message": messages, "probability": choices[:, -1].double().exp().numpy()})]
    elif module.has_symbols:
        parts = [pd.DataFrame({"datum": choices.argmax(1).numpy()}), pd.DataFrame(choices.numpy()).add_prefix("q_")]
    else:
        parts = [pd.DataFrame(choices[:, at].numpy()).add_prefix(name) for at, name in enumerate(("mean_", "scale_"))]
    if names:
        # A coordinate gives way to the columns that this table always has.
        taken = {name for part in (identifiers, *parts) for name in part}
        names, rows = [f"{name}_input" if name in taken else name for name in names], hypotheses.numpy()
        values = module.attribute_values
        parts.insert(0, decode(rows, values, names) if values else pd.DataFrame(rows, columns=names))
    return pd.concat([identifiers, *parts], axis=1)
