"""A run's config, checked for keys, types and kinds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, ValidationError

from ebmlab.errors import InputError
from ebmlab.experiments.contract import Experiment
from ebmlab.records import explain
from ebmlab.runs.config import Config, shipped_targets
from ebmlab.runs.parts import Part, locate

GROUPS = ("data", "energy", "loss", "sampler", "regulariser")


class Root(BaseModel):
    """The top-level keys that are plain values."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    budget: str
    beta: StrictFloat
    seed: Annotated[StrictInt, Field(ge=0)]
    tag: str
    device: str
    data_dir: str
    runs_dir: str


@dataclass(frozen=True)
class Settings:
    root: Root
    experiment: Experiment
    training: dict[str, Part]  # the experiment's own node, and one for each group that it uses
    evaluation: Part
    logger: Part

    @classmethod
    def of(cls, config: Config) -> "Settings":
        nodes = ("experiment", "evaluation", "logger", *GROUPS)
        try:
            root = Root(**{key: value for key, value in config.items() if key not in nodes})
        except ValidationError as error:
            raise InputError(explain(error)) from None
        root.beta += 0.0  # -0.0 is the same run as 0
        root.data_dir, root.runs_dir = (
            str(Path(p).expanduser().absolute()) for p in (root.data_dir, root.runs_dir)
        )

        training = {"experiment": Part.of(config.get("experiment"), "experiment")}
        experiment = training["experiment"].build()
        if not isinstance(experiment, Experiment):
            raise InputError(f"experiment._target_: {training['experiment'].path} is not an experiment")
        for group in GROUPS:
            if part := _fitting_part(config.get(group), group, experiment):
                training[group] = part
        evaluation = Part.of(config.get("evaluation") or {}, "evaluation", experiment.evaluation_settings)
        return cls(root, experiment, training, evaluation, Part.of(config.get("logger"), "logger"))

    @property
    def parts(self) -> dict[str, Part]:
        return self.training | {"evaluation": self.evaluation, "logger": self.logger}

    def config(self) -> Config:
        return self.root.model_dump() | {key: part.config() for key, part in self.parts.items()}

    def build(self, group: str, **sizes: Any) -> Any:
        return self.training[group].build(**sizes) if group in self.training else None

    def device(self, here: bool = True) -> torch.device:
        try:
            device = torch.device(self.root.device)
        except RuntimeError:
            device = torch.device("meta")
        if device.type not in ("cpu", "cuda", "mps"):
            raise InputError(f"device must be cpu, cuda, cuda:N or mps, not {self.root.device!r}")
        if here and (device.index or 0) >= (count := getattr(torch, device.type).device_count()):
            found = f"PyTorch finds {count} {device.type} devices here"
            raise InputError(f"device={device} is not available: {found}. Use device=cpu.")
        return device


def _fitting_part(node: Any, group: str, experiment: Experiment) -> Part | None:
    kinds = experiment.parts.get(group)
    if not node:
        if kinds:
            raise InputError(f"{experiment.name} needs a {group}")
        return None
    if not kinds:
        raise InputError(f"{experiment.name} uses no {group}, so that setting would be ignored")
    part = Part.of(node, group)
    kind = getattr(part.target, "kind", None)
    # A user's class need not declare a kind: the experiment's check tries it.
    if isinstance(kind, str) and kind not in kinds:
        targets = shipped_targets(group)
        fitting = [name for name in targets if getattr(locate(targets[name], group), "kind", None) in kinds]
        raise InputError(
            f"{group} is {part.path}, of the kind '{kind}'; {experiment.name} needs '{' or '.join(kinds)}'. "
            f"Choose one of: {', '.join(fitting)}"
        )
    return part
