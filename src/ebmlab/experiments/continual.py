"""Run class-incremental learning on Li et al.'s protocol, as Laakom et al. do for their Table 2."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AfterValidator
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ebmlab.accel.precision import Precision, resolve_precision
from ebmlab.continual.backbones import Backbone
from ebmlab.continual.energies import ConvClassifier, GatedConvEnergy
from ebmlab.continual.growth import with_more_classes
from ebmlab.continual.inputs import IMAGE_BATCH, AccuracyMatrix, caches_features
from ebmlab.continual.learner import ContinualLearner
from ebmlab.continual.methods import ExperienceReplay, Method, OneNegative, OnlineEwc
from ebmlab.continual.patches import QuadraticEnergy, SinglePass, unpack_scatter
from ebmlab.continual.published_trunk import published_trunk
from ebmlab.continual.replayed import ReplayedLoss
from ebmlab.continual.tasks import BoundaryAgnostic, BoundaryAware, TaskSplit
from ebmlab.continual.trunks import BackboneEnergy, FrozenTrunkEnergy, PretrainedTrunkEnergy, to_unit_range
from ebmlab.data.images import LabelledImages
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.base import Experiment, logged
from ebmlab.files import hub
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import Node, target
from ebmlab.training.steps import Data

# The quadratic energy needs its scatter matrix only to learn further classes. The matrix is large and
# symmetric, so model.pt keeps one triangle of it, apart from the weights.
SCATTER = "discriminant.scatter"


def _absolute_if_folder(backbone: str) -> str:
    """Make the path of a backbone's folder absolute, so that the run opens from any working directory."""
    folder = Path(backbone).expanduser()
    return str(folder.absolute()) if backbone and folder.is_dir() else backbone


@dataclass(eq=False, repr=False, kw_only=True)
class Continual(Experiment[LabelledImages]):
    """Trains a label energy on one task after another, and tests it on all tasks so far after each.

    The defaults are the CIFAR-10 protocol. configs/module/continual.yaml explains each setting.
    A closed-form energy has no optimiser: each of its steps absorbs one batch of the stream.
    """

    kinds: ClassVar = {
        "data": ("labelled images",),
        "energy": ("label energy", "closed-form label energy"),
        "loss": ("continual method",),
        "regulariser": ("regulariser",),
    }
    scoring: ClassVar = "ebmlab.scoring.continual.ContinualScoring"
    may_stop_early: ClassVar = False

    tasks: int = 5
    class_order: Literal["natural", "shuffled"] | tuple[int, ...] = "natural"
    boundaries: Literal["aware", "agnostic"] = "aware"
    aware_steps: int = 2000
    agnostic_steps: int = 3900
    batch_size: int = 128
    learning_rate: float = 1e-4
    augment: bool = True
    split: Literal["test", "validation"] = "test"
    pretraining: Literal["published"] | tuple[str, ...] = ()
    feature_layer: str | None = None
    feature_labels: Literal["own", "all"] = "own"
    backbone: Annotated[str, AfterValidator(_absolute_if_folder)] | None = None
    backbone_size: int | None = None
    # `auto` is resolved when the config is checked, so that the run's id and record have the real precision.
    backbone_precision: Annotated[Precision, AfterValidator(resolve_precision)] = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(learning_rate=self.learning_rate)
        # The list hides the backbone from torch, which would otherwise register it here and in the energy.
        self._backbones = [self._load_backbone(self.backbone)] if self.backbone is not None else []
        if self.backbone_size is not None and not self._backbones:
            raise InputError("there is no backbone, so experiment.backbone_size would be ignored")
        if self.backbone_precision != "float32" and not self._backbones:
            raise InputError("there is no backbone, so experiment.backbone_precision would be ignored")
        self.energy: nn.Module = self._energy_for(self.sizes["classes"])
        self._start: State = {}  # the model.pt of `init_from`
        self.closed_form = isinstance(self.energy, QuadraticEnergy)
        self.automatic_optimization = not self.closed_form
        self.notes: list[str] = []
        if self.pretraining and self.pretraining != "published" and not self.needs():
            raise InputError(
                "this energy has no pretrained trunk, so experiment.pretraining would be ignored"
            )

    @property
    def chooses_ridge(self) -> bool:
        """Return whether the energy chooses its own ridge, which the run then logs and reports."""
        return isinstance(self.energy, QuadraticEnergy) and self.energy.discriminant.ridge == "auto"

    @classmethod
    def sizes_of(cls, dataset: LabelledImages) -> dict[str, Any]:
        return {"image_shape": dataset.image_shape, "classes": dataset.classes}

    @classmethod
    def input_digests(cls, settings: Node) -> dict[str, str]:
        backbone = settings.get("backbone")
        if backbone is None:
            return {}
        return {"backbone": hub.model_digest(hub.model_folder(backbone, "backbone"))}

    def splits(self, dataset: LabelledImages) -> LabelledImages:
        if self.split == "test":
            return dataset
        return replace(dataset.for_validation(), pixel_ranges=dataset.pixel_ranges)

    def datamodule(self, dataset: LabelledImages, needed: Mapping[str, State]) -> Data:
        """Set up the stream of tasks.

        A batch is only its step's number. Drawing the images changes the learner, so that has to wait until
        the step, when any checkpoint has been restored.
        """
        if isinstance(self.energy, PretrainedTrunkEnergy) and not self._start:
            self._load_trunk(self.energy, dataset.name, needed.get("pretraining"))
        split = TaskSplit(dataset, self.tasks, self.class_order, self.seed)
        method = self.build("loss")
        if self._start:
            _require_same_ranges(dataset, self._start["coding"])
            _require_test_images(split)
            split = self._add_classes(split, method)
        self.task_split = split
        if isinstance(self.energy, QuadraticEnergy):
            if self.beta or self.boundaries != "aware" or not isinstance(method, OneNegative):
                raise InputError(
                    "the quadratic energy sees each image once, in closed form, so your loss, beta or "
                    "boundaries would be ignored"
                )
            self.single_pass = SinglePass(self.energy, split, self.seed)
            self.steps = self.single_pass.steps
            self.task_ends: list[int] = []
            return Data(self.steps, lambda step: step)
        stream = (
            BoundaryAware(self.aware_steps, self.batch_size)
            if self.boundaries == "aware"
            else BoundaryAgnostic(self.agnostic_steps, self.batch_size)
        )
        self.continual = ContinualLearner(
            self.energy,
            method,
            split,
            stream,
            self.seed,
            augment=self.augment,
            beta=self.beta,  # The learner adds β * regulariser(features) to the loss.
            regulariser=self.build("regulariser", dataset_size=len(dataset.y_train) // split.tasks),
            feature_layer=self.feature_layer,
            feature_labels=self.feature_labels,
        )
        if memory := self._memory_for(method):
            method.load_state_dict(memory)
        self.loss = ReplayedLoss(self.continual)  # This replays the loss as a CUDA graph where it can.
        self.steps = self.continual.steps
        self.task_ends = self.continual.task_ends
        # The learner holds the test images, so Lightning needs only a placeholder batch.
        return Data(self.steps, lambda step: step, ["the tasks seen so far"])

    def cache_in(self, folder: Path) -> None:
        if isinstance(self.energy, FrozenTrunkEnergy):
            self.energy.cache_dir = folder

    def training_step(self, _: int, step: int) -> Tensor | None:
        if self.closed_form:
            if accuracies := self.single_pass.take(step):
                row = {"step": float(len(accuracies) - 1), **_task_row(accuracies)}
                if self.chooses_ridge:
                    row["ridge"] = self.single_pass.energy.discriminant.last_ridge
                self.log_dict(row)
            return None
        loss, diagnosis = self.loss(step, self.logs_at(step))
        if diagnosis:
            self.log_dict({"loss": loss, **diagnosis})
        return loss

    def validation_steps(self) -> list[int]:
        return self.task_ends

    def validation_step(self, _: object) -> None:
        """Close the task that has just ended, and log the accuracy on every task so far."""
        steps_done = self.trainer.fit_loop.batch_idx + 1
        if steps_done in self.task_ends:
            accuracies = self.continual.close_task(self.task_ends.index(steps_done))
            self.log_dict(_task_row(accuracies), batch_size=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.closed_form:
            return None
        return self.optimise(self.continual.trained_parameters(), lr=self.learning_rate)

    def needs(self) -> dict[str, list[str]]:
        if (
            self._start
            or self.pretraining == "published"
            or not isinstance(self.energy, PretrainedTrunkEnergy)
        ):
            return {}
        trunk = ["experiment=pretraining", f"experiment.channels={self.energy.channels}"]
        return {"pretraining": [*trunk, *self.pretraining]}

    def _load_trunk(self, energy: PretrainedTrunkEnergy, data_name: str, pretrained: State | None) -> None:
        """Load Li et al.'s trunk or that of the pretraining run, and say which in the run's notes."""
        if self.pretraining == "published":
            energy.load_trunk(published_trunk(energy.channels))
            self.notes = [f"{data_name}: the frozen trunk is the one that Li et al. publish."]
        elif pretrained:
            energy.load_trunk(pretrained["classifier"])
            self.notes = [f"{data_name}: the frozen trunk was pretrained on {pretrained['recipe']}."]

    def refusals(self) -> dict[str, str]:
        if not self.closed_form:
            return {}
        keys = ("optimizer", "scheduler", "trainer.precision", "trainer.gradient_clip_val")
        return dict.fromkeys(keys, "the quadratic energy is solved in closed form")

    def check(self, data: Data) -> str:
        if not self.closed_form:
            self.to(self.device).continual.try_energy()
        return "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        if isinstance(self.energy, QuadraticEnergy):
            kept: State = {"scatter": self.energy.discriminant.packed_scatter()}
            matrix = [_accuracies_in(row) for row in curves if "tasks_seen" in row]
            metrics = {"ridge": logged(curves, "ridge")[-1]} if self.chooses_ridge else {}
        else:
            method = self.continual.method
            kept = {"replay": method.state_dict()} if isinstance(method, ExperienceReplay) else {}
            matrix = self.continual.finish().rows
            metrics = {
                name: statistics.median(logged(curves, name)) for name in ("diversity", "gradient_ratio")
            }
        return kept | {
            "classes": list(self.task_split.data.class_names),
            "backbone": self._backbone_facts(),
            "class_order": self.task_split.class_order,
            "metrics": metrics,
            "notes": self.notes,
            "energy": {name: value for name, value in self.energy.state_dict().items() if name != SCATTER},
            "accuracy_matrix": matrix,
        }

    def load_model(self, model: State) -> Self:
        self._require_backbone_of(model)
        classes = len(model["classes"]) if "classes" in model else self.sizes["classes"]
        if classes != self.sizes["classes"]:  # It also knows the classes of its `init_from`.
            self._replace_energy(self._energy_for(classes), classes)
        not_saved = {name: value for name, value in self.energy.state_dict().items() if name == SCATTER}
        return super().load_model(model | {"energy": model["energy"] | not_saved})

    @torch.no_grad()
    def label_energies(self, pixels: Tensor) -> Tensor:
        """Return the energies of uint8 `(N, C, H, W)` images, as an `(N, classes)` tensor on the CPU."""
        if pixels.dtype != torch.uint8 or pixels.shape[1:] != tuple(self.sizes["image_shape"]):
            raise InputError(
                f"images must be uint8, each of shape {tuple(self.sizes['image_shape'])}, "
                f"not {pixels.dtype} of shape {tuple(pixels.shape[1:])}"
            )
        labels = torch.arange(self.sizes["classes"], device=self.device)
        was_training = self.energy.training
        energies = torch.empty(len(pixels), len(labels))
        self.energy.eval()
        try:
            for start in range(0, len(pixels), IMAGE_BATCH):
                rows = slice(start, start + IMAGE_BATCH)
                x = pixels[rows].to(self.device).permute(0, 2, 3, 1).contiguous()
                energies[rows] = self.energy(to_unit_range(x), labels.expand(len(x), -1))
        finally:
            self.energy.train(was_training)
        return energies

    # Continuing from a trained model, with further classes.

    def start_from(self, model: State) -> None:
        """Check the earlier model. `datamodule` loads its weights, once the further classes are known."""
        if "accuracy_matrix" not in model:
            raise InputError("it is not a continual run")
        earlier = model["hyper_parameters"]
        shape = tuple(earlier["sizes"]["image_shape"])
        if shape != tuple(self.sizes["image_shape"]):
            raise InputError(f"its images had the shape {shape}, and these have {self.sizes['image_shape']}")
        self._require_backbone_of(model)
        self._require_same_energy(earlier.get("parts", self.parts)["energy"])
        weights = dict(model["energy"])
        if self.closed_form:
            if "scatter" not in model:
                raise InputError("an earlier ebmlab left the covariance out of its model.pt: train it again")
            weights[SCATTER] = unpack_scatter(model["scatter"])
        # Loading into a spare energy refuses weights of other sizes.
        self._energy_for(len(model["coding"]["classes"])).load_state_dict(weights)
        self._start = model | {"energy": weights, "scatter": None}
        self.notes = list(model["notes"])

    def preprocessing(self, dataset: LabelledImages) -> Preprocessing:
        """Add the classes and the pixel ranges of `init_from` to those of the data."""
        preprocessing = super().preprocessing(dataset).copy()
        earlier = self._start.get("coding", {})
        preprocessing["classes"] = list(dict.fromkeys([*earlier.get("classes", ()), *dataset.class_names]))
        if ranges := preprocessing.get("pixel_ranges", {}) | earlier.get("pixel_ranges", {}):
            preprocessing["pixel_ranges"] = ranges
        return preprocessing

    def _require_same_energy(self, earlier: Node) -> None:
        """Refuse an earlier energy whose weights would mean something else under this run's settings."""
        ours = self.parts["energy"]
        keys = ["_target_"]
        if self.closed_form and self._backbones:  # The settings of its patches are then ignored.
            keys.append("random_features")
            ours, earlier = ({"random_features": 0} | node for node in (ours, earlier))
        elif ours["_target_"].startswith("ebmlab."):
            keys += sorted((ours.keys() & earlier.keys()) - {"ridge"})
        for key in keys:
            if earlier[key] != ours[key]:
                raise InputError(f"it has energy.{key}={earlier[key]}, and this run has {ours[key]}")

    def _add_classes(self, split: TaskSplit, method: Method) -> TaskSplit:
        """Extend the earlier energy to this data's classes, and return the tasks with its labels."""
        learnt = self._start["coding"]["classes"]
        if set(learnt) - set(split.data.class_names):
            if isinstance(method, OnlineEwc):
                raise InputError(
                    "init_from: model.pt has no Fisher information, so EWC would protect nothing"
                )
            if isinstance(method, ExperienceReplay) and not self._memory_for(method):
                raise InputError(
                    "init_from: it has no memory to replay. That takes loss=replay in both runs, with the "
                    "same loss.capacity and experiment.augment."
                )
        split = split.after(learnt)
        energy = with_more_classes(
            self._energy_for, self._start.pop("energy"), len(learnt), split.data.classes
        )
        self._replace_energy(self.initialise(energy), split.data.classes)
        return split

    def _memory_for(self, method: Method) -> State:
        """Return the earlier run's replay memory, or nothing if this method cannot continue with it."""
        kept = self._start.get("replay")
        if not (kept and isinstance(method, ExperienceReplay)):
            return {}
        holds_features = caches_features(self.energy, self.augment)
        fits = len(kept["memory"]) == method.capacity and kept["memory"].is_floating_point() == holds_features
        return kept if fits else {}

    def _replace_energy(self, energy: nn.Module, classes: int) -> None:
        self.energy = energy.to(self.device).train(self.training)
        self.sizes = self.hparams["sizes"] = self.sizes | {"classes": classes}

    # Building the energy, with or without a backbone.

    def _energy_for(self, classes: int) -> nn.Module:
        sizes = self.sizes | {"classes": classes}
        if not self._backbones:
            return self.build_energy(**sizes)
        backbone = self._backbones[0]
        if self._energy_is(QuadraticEnergy):
            return self.build_energy(**sizes, backbone=backbone)
        head = self.build_energy(**sizes | {"image_shape": (backbone.size, 1, 1)})
        return BackboneEnergy(backbone, head)

    def _energy_is(self, *kinds: type) -> bool:
        selected = target(self.parts["energy"], "energy")
        return isinstance(selected, type) and issubclass(selected, kinds)

    def _load_backbone(self, source: str) -> Backbone:
        has_trunk = self._energy_is(GatedConvEnergy, ConvClassifier, FrozenTrunkEnergy)
        if has_trunk and not self._energy_is(QuadraticEnergy):
            raise InputError(
                f"{self.parts['energy']['_target_']} has a trunk of its own. "
                "With a backbone, choose energy=quadratic, gated_mlp or softmax_mlp."
            )
        return Backbone(source, self.backbone_size, self.backbone_precision)

    def _backbone_facts(self) -> State:
        """Return what identifies the backbone in model.pt, or nothing if there is no backbone."""
        if not self._backbones:
            return {}
        backbone = self._backbones[0]
        return {name: getattr(backbone, name) for name in ("source", "side", "digest", "precision")}

    def _require_backbone_of(self, model: State) -> None:
        stored = model.get("backbone", {})
        ours = self._backbone_facts()
        if any(stored.get(key) != ours.get(key) for key in ("side", "digest")):
            raise InputError(
                f"it was trained on {_describe_backbone(stored)}, and here is {_describe_backbone(ours)}"
            )
        precision = stored.get("precision", "float32")  # A model that does not say was trained in float32.
        if ours and precision != ours["precision"]:
            raise InputError(
                f"its backbone computed in {precision}, and this one would in {ours['precision']}. "
                f"Set experiment.backbone_precision={precision}."
            )


def _describe_backbone(facts: State) -> str:
    if not facts:
        return "no backbone"
    return f"{facts['source']} (weights {facts['digest']}) at experiment.backbone_size={facts['side']}"


def _require_test_images(split: TaskSplit) -> None:
    """Refuse a task whose held-out images were all left out, because `init_from` was trained on them."""
    for labels, rows in zip(split.classes.tolist(), split.test_rows, strict=True):
        if not len(rows):
            names = ", ".join(split.data.class_names[label] for label in labels)
            raise InputError(
                f"init_from was trained on every held-out image of the task with the classes {names}, "
                "which leaves too few to score on. Add new images of those classes."
            )


def _require_same_ranges(dataset: LabelledImages, earlier: Preprocessing) -> None:
    """Refuse images whose pixels are read in another range than the earlier run used for their dtype."""
    ranges = {"uint8": [0.0, 255.0]} | earlier.get("pixel_ranges", {})
    for dtype, ends in dataset.pixel_ranges.items():
        if ranges.get(dtype, [*ends]) != [*ends]:
            black, white = ranges[dtype]
            raise InputError(
                f"init_from read {dtype} pixels in another range: set data.pixel_range=[{black:g},{white:g}]"
            )


def _task_row(accuracies: list[float]) -> dict[str, float]:
    """Turn a row of the accuracy matrix into values for the curves."""
    by_task = {f"accuracy_task_{task}": value for task, value in enumerate(accuracies, 1)}
    return {"tasks_seen": float(len(accuracies)), "accuracy": AccuracyMatrix([accuracies]).final, **by_task}


def _accuracies_in(row: CurveRow) -> list[float]:
    """Invert `_task_row`."""
    return [row[f"accuracy_task_{task}"] for task in range(1, int(row["tasks_seen"]) + 1)]
