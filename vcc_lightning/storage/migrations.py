"""Bringing the checkpoints and the settings that earlier releases stored to the present format."""

from typing import Any

from vcc_lightning._utils.files import require_known_format
from vcc_lightning.channels.flags import channel_from_flags
from vcc_lightning.errors import InputError

# A change to what a checkpoint holds needs a new number, and a step in `upgrade`.
CHECKPOINT_FORMAT = 4
_RENAMED_IN_FORMAT_2 = {
    "pair.units.": "channel.standardizer.",
    "pair.": "channel.",
    "recipe.guide.": "recipe.exact_teacher.",
}
_DATAMODULES = {"mixture": "MixtureDataModule", "points": "PointsDataModule", "lexicon": "LexiconDataModule"}


def upgrade(checkpoint: Any, source: str) -> None:
    """Check `checkpoint`, and bring it to the present format in place. `source` names it in errors."""
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{source} is not a vcc_lightning checkpoint")
    require_known_format(checkpoint["format_version"], source, CHECKPOINT_FORMAT)
    is_first = checkpoint["format_version"] == 1
    for entry in ("state_dict", "global_step", "settings" if is_first else "hyper_parameters"):
        if entry not in checkpoint:
            raise InputError(f"{source} is not a whole vcc_lightning checkpoint: it has no {entry}")
    if is_first:
        _from_format_1(checkpoint)
    if checkpoint["format_version"] == 2:
        _from_format_2(checkpoint)
    if checkpoint["format_version"] == 3:
        _from_format_3(checkpoint)


def upgrade_settings(settings: dict[str, Any]) -> None:
    """Fill in, in place, what a stored run's `settings` lack if they are older than a setting that now exists."""
    if settings.get("task") == "points" and isinstance(settings.get("data"), dict) and "seed_everything" in settings:
        # The run's own seed used to pick the held-out rows.
        settings["data"].setdefault("split_seed", settings["seed_everything"])


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Upgrade from format 1, which had the run's settings, no hyperparameters, and other names for some weights."""
    settings, state = checkpoint["settings"], checkpoint["state_dict"]
    for old, new in _RENAMED_IN_FORMAT_2.items():
        state = {new + name.removeprefix(old) if name.startswith(old) else name: value for name, value in state.items()}
    checkpoint["state_dict"] = state
    weights = {name: settings["model"][name] for name in ("epsilon", "delta")}
    checkpoint |= {"format_version": 2, "hyper_parameters": dict(settings["model"]), "initial_objective": weights}
    data = checkpoint.setdefault(_DATAMODULES[settings["task"]], {"fingerprint": None})
    data["seed"] = settings["seed_everything"]
    if not _is_on_lexicon(checkpoint):
        checkpoint["hyper_parameters"]["hypothesis_shape"] = [len(checkpoint["coordinates"])]
        if "recipe._extra_state" in state:
            state["recipe._extra_state"]["exact_teacher"] = weights
        return
    checkpoint |= {"starts_from_lexicon": True, "kept_objective": True}
    data |= {"labels": checkpoint["labels"], "noise_scales": settings["data"]["noise_scales"] or []}
    if "loops" in checkpoint:
        # Lightning counts the steps of manual optimisation, which this was, in another place.
        loop = checkpoint["loops"]["fit_loop"]
        steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = steps


def _from_format_2(checkpoint: dict[str, Any]) -> None:
    """Upgrade from format 2, which did not say what the weights mean, and kept attributes' values apart."""
    checkpoint["format_version"], settings = 3, checkpoint["hyper_parameters"]
    if not _is_on_lexicon(checkpoint):
        likelihood = settings.get("likelihood", "gaussian")
        family = settings.get("covariance", "diagonal") if likelihood == "gaussian" else likelihood
        checkpoint["meaning"] = {
            "channel": channel_from_flags(settings).meaning,
            "likelihood": likelihood,
            "family": family,
        }
        if values := checkpoint.get("attribute_values"):
            settings["attribute_values"] = values


def _from_format_3(checkpoint: dict[str, Any]) -> None:
    """Upgrade from format 3, which had one standardizer for both agents, and little in the state dictionary."""
    checkpoint["format_version"], settings = 4, checkpoint.get("settings", {})
    upgrade_settings(settings)
    extra = {"initial_objective": checkpoint.pop("initial_objective")}
    extra["objective"] = {name: checkpoint["hyper_parameters"][name] for name in ("epsilon", "delta")}
    if _is_on_lexicon(checkpoint):
        extra |= {name: checkpoint.pop(name) for name in ("labels", "starts_from_lexicon", "kept_objective")}
    else:
        extra |= {name: checkpoint.pop(name, None) for name in ("coordinates", "attribute_values")}
        shape, observed = (
            checkpoint["hyper_parameters"].get(f"{name}_shape") for name in ("hypothesis", "observation")
        )
        extra["shapes"] = shape or list(checkpoint["state_dict"]["channel.standardizer.centre"].shape), observed
        table, holdout = checkpoint.get("PointsDataModule"), settings.get("data", {}).get("holdout")
        extra |= {"split": table and table | {"holdout": holdout}, "potentials": checkpoint.pop("potentials", {})}
        extra |= {"attributes": {}, "plan": _plan_of(checkpoint["state_dict"].get("recipe._extra_state"))}
    # Lightning's WeightAveraging keeps a second state.
    for state in (checkpoint[name] for name in ("state_dict", "current_model_state") if name in checkpoint):
        state["_extra_state"] = extra
        if _is_on_lexicon(checkpoint):
            state |= {
                name.replace("recipe.", "phases."): state.pop(name)
                for name in list(state)
                if name.startswith("recipe.")
            }
        else:
            _rename_for_format_4(state)


def _plan_of(recipe: dict[str, Any] | None) -> dict[str, Any]:
    """The fields of a Plan, from the extra state of a recipe of format 3 or earlier. The paper's recipe had none."""
    if recipe is None or None in recipe["peaks"].values():
        return {"opening_steps": 0}
    plan = {"peaks": tuple(recipe["peaks"].values()), "description": recipe.get("start_in_words")}
    plan["opening_steps"] = recipe.get("imitation_steps") or recipe.get("annealing_steps", 0)
    if "exact_teacher" in recipe:
        return plan | {"imitated_at": (recipe["exact_teacher"]["epsilon"], recipe["exact_teacher"]["delta"])}
    if "is_rising" in recipe:
        # Under format 2, ε rose from 0 if messages were drawn, and fell from 0.9 if they were summed over.
        recipe = (
            recipe | {"estimator": "sample", "first_epsilon": 0.0}
            if recipe["is_rising"]
            else recipe | {"first_epsilon": 0.9}
        )
    annealed_from = (recipe["first_epsilon"], recipe.get("extra_delta", 0.0)) if "first_epsilon" in recipe else None
    return plan | {"annealed_from": annealed_from, "estimator": recipe.get("estimator")}


def _rename_for_format_4(state: dict[str, Any]) -> None:
    """Give the teacher a standardizer of its own, and take the exact teacher out of the recipe."""
    for name in ("centre", "scale"):
        shared = state[f"channel.standardizer.{name}"].clone()
        state[f"channel.teacher_standardizer.{name}"] = state.pop(f"channel.observation_standardizer.{name}", shared)
    exact = {name.rpartition(".")[2]: state.pop(name) for name in list(state) if name.startswith("recipe.")}
    if "potentials" in exact:
        epsilon = exact.pop("_extra_state")["exact_teacher"]["epsilon"]
        defaults = {"epsilon": exact["potentials"].new_tensor(max(epsilon, 0.05))}
        defaults["log_data_prior"] = state["channel.data_logits"].double().log_softmax(0)
        defaults |= {"log_weights": 0 * exact["potentials"].unsqueeze(1)} if "mean" in exact else {}
        state |= {f"exact_teacher.{name}": value for name, value in (defaults | exact).items()}


def _is_on_lexicon(checkpoint: dict[str, Any]) -> bool:
    return "ensemble.support" in checkpoint["state_dict"]
