"""A run's config, checked for keys, types and kinds, and for settings that could not work."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, ValidationError
from pytorch_lightning import LightningDataModule, LightningModule
from pytorch_lightning.callbacks import (
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
    RichProgressBar,
    TQDMProgressBar,
)

from ebmlab.errors import InputError
from ebmlab.experiments.base import ADAM, Experiment
from ebmlab.runs.config import shipped_targets
from ebmlab.runs.fit import GROUPS, OURS_TO_SET, SHARED_SETTINGS, TRAINER, is_ours
from ebmlab.runs.score import checked_evaluation, scoring_node
from ebmlab.store.records import Config, explain
from ebmlab.training.callbacks import Beta
from ebmlab.training.parts import Node, checked, parameters, target

_GIVEN_BY_THE_RUN = ("beta", "seed", "parts", "sizes")
_ONLY_WATCHING = (
    *(DeviceStatsMonitor, LearningRateMonitor, ModelCheckpoint),
    *(ModelSummary, RichModelSummary, RichProgressBar, TQDMProgressBar),
)
_ONLY_SHOWING = ("enable_progress_bar", "enable_model_summary", "profiler", "detect_anomaly")
_FOR_ANY_EXPERIMENT = (
    *("_target_", "precision", "gradient_clip_val", "gradient_clip_algorithm", "val_check_interval"),
    *("deterministic", "benchmark", *_ONLY_SHOWING),
)
_ONE_DEVICE = "a run is one process on one device, which device= chooses"
_TRAINER_REFUSALS = dict.fromkeys(OURS_TO_SET, "ebmlab sets it") | {
    **dict.fromkeys(("accelerator", "devices", "strategy", "num_nodes"), _ONE_DEVICE),
    **dict.fromkeys(("fast_dev_run", "barebones"), "it leaves no checkpoint or curves: try budget=smoke"),
    "logger": "choose one with logger=",
    "callbacks": "add one with +callbacks.NAME._target_=",
    "max_time": "the result would depend on the clock",
}
_STEP_REFUSALS = {
    "accumulate_grad_batches": "the buffer, the averages and the schedule move with each batch",
    "log_every_n_steps": "set experiment.log_every",
}


class _Values(BaseModel):
    """The top-level keys that are plain values."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    budget: str
    beta: StrictFloat
    seed: Annotated[StrictInt, Field(ge=0)]
    tag: str
    reuse: Literal["same_code", "any_code"] = "same_code"
    init_from: str | None = None
    device: str
    data_dir: str
    runs_dir: str


def checked_config(config: Config) -> Config:
    """With typed values, absolute folders, and the defaults of the groups that it selects nothing in."""
    nodes: tuple[str, ...] = ("experiment", "evaluation", "logger", "trainer", "callbacks", *GROUPS)
    if "backbone" in config:  # only a short way to write experiment.backbone
        if config["backbone"] not in (None, (config.get("experiment") or {}).get("backbone")):
            raise InputError(
                "backbone would be ignored: experiment=continual takes it, as experiment.backbone"
            )
        nodes += ("backbone",)
    try:
        values = _Values(**{key: value for key, value in config.items() if key not in nodes}).model_dump()
    except ValidationError as error:
        raise InputError(explain(error)) from None
    values["beta"] += 0.0  # -0.0 is the same run as 0
    values |= {key: str(Path(values[key]).expanduser().absolute()) for key in ("data_dir", "runs_dir")}
    if values["init_from"] == "":  # as an unset shell variable leaves it
        raise InputError("init_from is empty: give a run's folder")
    if start := values.pop("init_from"):
        path = Path(start).expanduser().absolute()
        values["init_from"] = str(path.parent if path.name == "model.pt" else path)

    module = target(config.get("experiment"), "experiment")
    chosen = {group: config[group] for group in GROUPS if config.get(group)}
    # In Lightning's and torch's nodes, null leaves a setting to the experiment.
    chosen |= {group: _given(chosen[group]) for group in ("optimizer", "scheduler") if group in chosen}
    chosen["trainer"] = TRAINER | _given(config.get("trainer") or {})
    if chosen["trainer"].get("precision") in (32, "32", "32-true"):
        del chosen["trainer"]["precision"]  # the default, by another spelling
    callbacks = {name: node for name, node in (config.get("callbacks") or {}).items() if node}
    for key in chosen["trainer"].keys() & _TRAINER_REFUSALS.keys():
        raise InputError(f"trainer.{key} cannot be set: {_TRAINER_REFUSALS[key]}")
    betas = [name for name, node in callbacks.items() if _is(target(node, f"callbacks.{name}"), Beta)]
    if _is(module, Experiment):
        values |= _our_nodes(config, module, chosen, bool(betas))  # type: ignore[arg-type]
    else:
        values |= _own_nodes(config, module, chosen, bool(betas))
    values |= {
        key: checked(node, key) for key, node in (chosen | {"logger": config.get("logger") or {}}).items()
    }
    return values | {
        "callbacks": {name: checked(node, f"callbacks.{name}") for name, node in callbacks.items()}
    }


def provenance_keys(config: Config) -> set[str]:
    """The dotted keys that do not affect results. A class lists its own as `provenance`."""
    nodes = {key: config[key] for key in ("experiment", *GROUPS) if key in config}
    nodes |= {f"callbacks.{name}": node for name, node in config["callbacks"].items()}
    nodes |= {"evaluation": scoring_node(config)} if is_ours(config) else {}
    keys = {f"trainer.{name}" for name in _ONLY_SHOWING}
    for key, node in nodes.items():
        named = target(node, key)
        keys |= {
            f"{key}.{name}"
            for name in (node if named in _ONLY_WATCHING else getattr(named, "provenance", ()))
        }
    return keys


def _our_nodes(config: Config, module: type[Experiment[Any]], chosen: Config, has_beta: bool) -> Config:
    name = config["experiment"].get("name") or module.__name__
    for key in config["experiment"].keys() & set(_GIVEN_BY_THE_RUN):
        raise InputError(f"unknown key experiment.{key}")
    if has_beta:
        raise InputError(f"{name} adds β to its loss itself, so callbacks=beta would add it twice")
    for key in chosen["trainer"].keys() - set(_FOR_ANY_EXPERIMENT):
        reason = _STEP_REFUSALS.get(
            key, "it trains for a number of steps that experiment.* sets, as one epoch"
        )
        raise InputError(f"trainer.{key} cannot be set for {name}: {reason}")
    if str(precision := chosen["trainer"].get("precision", "32-true")) not in (
        "32-true",
        "bf16-mixed",
        "16-mixed",
    ):
        raise InputError(
            f"{name} keeps float32 weights: trainer.precision is bf16-mixed or 16-mixed, not {precision}"
        )
    if module.takes_optimizer:
        chosen.setdefault("optimizer", ADAM)
    for group in (group for group in GROUPS if group not in ("optimizer", "scheduler")):
        _require_fit(name, group, chosen.get(group), module.kinds.get(group, ()))
    return {
        "experiment": checked(config["experiment"] | {"name": name}, "experiment"),
        "evaluation": checked_evaluation(config),
    }


def _require_fit(name: str, group: str, node: Node | None, kinds: tuple[str, ...]) -> None:
    if bool(node) != bool(kinds):
        raise InputError(
            f"{name} needs a {group}" if kinds else f"{name} uses no {group}, so it would be ignored"
        )
    if node and _is(target(node, group), LightningDataModule):
        raise InputError(f"{name} reads {' or '.join(kinds)}. A DataModule goes with experiment=lightning.")
    # A user's class need not declare a kind: the experiment's check tries it.
    if node and isinstance(kind := getattr(target(node, group), "kind", None), str) and kind not in kinds:
        options = {
            option: target({"_target_": path}, group) for option, path in shipped_targets(group).items()
        }
        fitting = [option for option, named in options.items() if getattr(named, "kind", None) in kinds]
        raise InputError(
            f"{group} is {node['_target_']}, of the kind '{kind}'; {name} needs '{' or '.join(kinds)}'. "
            f"Choose one of: {', '.join(fitting)}"
        )


def _own_nodes(config: Config, module: Callable[..., Any], chosen: Config, has_beta: bool) -> Config:
    """Those of a LightningModule that knows nothing of ebmlab."""
    node, name = config["experiment"], config["experiment"]["_target_"]
    if not _is(module, LightningModule):
        other = any(base.__module__.startswith("lightning.") for base in getattr(module, "__mro__", ()))
        advice = ": import it from pytorch_lightning, which is the same code as lightning.pytorch" * other
        raise InputError(f"experiment._target_: {name} is not a pytorch_lightning.LightningModule{advice}")
    if "data" in chosen and not _is(target(chosen["data"], "data"), LightningDataModule):
        raise InputError(f"{name} needs experiment=lightning, and a LightningDataModule as data._target_")
    for group in sorted(
        chosen.keys() - {"data", "trainer", *parameters(module), *["regulariser"] * has_beta}
    ):
        raise InputError(
            f"{name} has no parameter {group}, so that would be ignored: start from experiment=lightning"
        )
    if config["beta"] and not has_beta:
        raise InputError(f"beta would be ignored: add callbacks=beta, which gives {name} the regulariser")
    if chosen["trainer"].get("max_epochs", -1) < 0 and chosen["trainer"].get("max_steps", -1) < 0:
        raise InputError("say how long to train, with trainer.max_epochs or trainer.max_steps")
    shared = {key: node[key] for key in SHARED_SETTINGS if key in node and key not in parameters(module)}
    own = checked({key: value for key, value in node.items() if key not in shared}, "experiment")
    return {"experiment": own | shared, "evaluation": checked_evaluation(config)}


def _given(node: Node) -> Node:
    return {key: value for key, value in node.items() if value is not None}


def _is(named: object, kind: type) -> bool:
    return isinstance(named, type) and issubclass(named, kind)
