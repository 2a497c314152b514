"""Class-incremental learning on Li et al.'s protocol, which is Laakom et al.'s Table 2."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AfterValidator
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ebmlab.continual.backbones import Backbone
from ebmlab.continual.energies import ConvClassifier, GatedConvEnergy
from ebmlab.continual.growth import grown, marks
from ebmlab.continual.inputs import IMAGE_BATCH, AccuracyMatrix, caches_features
from ebmlab.continual.learner import ContinualLearner
from ebmlab.continual.methods import ExperienceReplay, Method, OneNegative, OnlineEwc
from ebmlab.continual.patches import QuadraticEnergy, SinglePass, unpacked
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

# Predicting needs only its solution. For further classes, model.pt has half of it, apart from the weights.
SCATTER = "discriminant.scatter"


def _located(backbone: str) -> str:
    """A folder by its whole path, so that the run opens from anywhere."""
    folder = Path(backbone).expanduser()
    return str(folder.absolute()) if backbone and folder.is_dir() else backbone


@dataclass(eq=False, repr=False, kw_only=True)
class Continual(Experiment[LabelledImages]):
    """The defaults are the CIFAR-10 protocol. configs/module/continual.yaml explains each setting.

    A closed-form energy has no optimiser: each of its steps takes in one batch of the stream.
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
    pretraining: tuple[str, ...] = ()
    feature_layer: str | None = None
    feature_labels: Literal["own", "all"] = "own"
    backbone: Annotated[str, AfterValidator(_located)] | None = None
    backbone_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(learning_rate=self.learning_rate)
        # In a list, or it would be a part of this module twice.
        self._backbones = [self._load_backbone(self.backbone)] if self.backbone is not None else []
        if self.backbone_size is not None and not self._backbones:
            raise InputError("there is no backbone, so experiment.backbone_size would be ignored")
        self.energy: nn.Module = self._energy_for(self.sizes["classes"])
        self._start: State = {}
        self.closed_form = isinstance(self.energy, QuadraticEnergy)
        self.automatic_optimization = not self.closed_form
        self.notes: list[str] = []
        if self.pretraining and not self.needs():
            raise InputError(
                "this energy has no pretrained trunk, so experiment.pretraining would be ignored"
            )

    @classmethod
    def sizes_of(cls, dataset: LabelledImages) -> dict[str, Any]:
        return {"image_shape": dataset.image_shape, "classes": dataset.classes}

    @classmethod
    def input_digests(cls, settings: Node) -> dict[str, str]:
        if (backbone := settings.get("backbone")) is None:
            return {}
        return {"backbone": hub.model_digest(hub.model_folder(backbone, "backbone"))}

    def datamodule(self, dataset: LabelledImages, needed: Mapping[str, State]) -> Data:
        """A batch is only its number: making it changes the learner, which must follow any checkpoint."""
        if (trunk := needed.get("pretraining")) and isinstance(self.energy, PretrainedTrunkEnergy):
            self.energy.load_trunk(trunk["classifier"])
            self.notes = [f"{dataset.name}: the frozen trunk was pretrained on {trunk['recipe']}."]
        images = dataset.for_validation() if self.split == "validation" else dataset
        split, method = TaskSplit(images, self.tasks, self.class_order, self.seed), self.build("loss")
        if self._start:
            _require_same_ranges(dataset, self._start["coding"])
            split = self._go_on(split, method)
        self.task_split = split
        if isinstance(self.energy, QuadraticEnergy):
            if self.beta or self.boundaries != "aware" or not isinstance(method, OneNegative):
                ignored = "your loss, beta or boundaries would be ignored"
                raise InputError(f"the quadratic energy sees each image once, in closed form: {ignored}")
            self.single_pass = SinglePass(self.energy, split, self.seed)
            self.steps, self.task_ends = self.single_pass.steps, []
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
            beta=self.beta,  # it returns loss + β * regulariser(features)
            regulariser=self.build("regulariser", dataset_size=len(images.y_train) // split.tasks),
            feature_layer=self.feature_layer,
            feature_labels=self.feature_labels,
        )
        if memory := self._memory_for(method):
            method.load_state_dict(memory)
        self.loss = ReplayedLoss(self.continual)  # its `loss`, as a CUDA graph where it can be
        self.steps, self.task_ends = self.continual.steps, self.continual.task_ends
        return Data(self.steps, lambda step: step, ["the tasks seen so far"])

    def cache_in(self, folder: Path) -> None:
        if isinstance(self.energy, FrozenTrunkEnergy):
            self.energy.cache_dir = folder

    def training_step(self, _: int, step: int) -> Tensor | None:
        if self.closed_form:
            if accuracies := self.single_pass.take(step):
                self.log_dict({"step": float(len(accuracies) - 1), **_task_row(accuracies)})
            return None
        loss, diagnosis = self.loss(step, self.logs_at(step))
        if diagnosis:
            self.log_dict({"loss": loss, **diagnosis})
        return loss

    def validation_steps(self) -> list[int]:
        return self.task_ends

    def validation_step(self, _: object) -> None:
        """Close the task that has just ended, with the accuracy on every task so far."""
        if (done := self.trainer.fit_loop.batch_idx + 1) in self.task_ends:
            self.log_dict(_task_row(self.continual.close_task(self.task_ends.index(done))), batch_size=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.closed_form:
            return None
        return self.optimise(self.continual.trained_parameters(), lr=self.learning_rate)

    def needs(self) -> dict[str, list[str]]:
        if self._start or not isinstance(self.energy, PretrainedTrunkEnergy):
            return {}
        channels = next(layer.out_channels for layer in self.energy.modules() if isinstance(layer, nn.Conv2d))
        trunk = ["experiment=pretraining", f"experiment.channels={channels}"]
        return {"pretraining": [*trunk, *self.pretraining]}

    def refusals(self) -> dict[str, str]:
        keys = ("optimizer", "scheduler", "trainer.precision", "trainer.gradient_clip_val")
        return (
            dict.fromkeys(keys, "the quadratic energy is solved in closed form") if self.closed_form else {}
        )

    def check(self, data: Data) -> str:
        if not self.closed_form:
            self.to(self.device).continual.try_energy()
        return "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        if isinstance(self.energy, QuadraticEnergy):
            kept: State = {"scatter": self.energy.discriminant.packed_scatter()}
            ends = (row for row in curves if "tasks_seen" in row)
            matrix = [[row[f"accuracy_task_{k + 1}"] for k in range(int(row["tasks_seen"]))] for row in ends]
            metrics = {}
        else:
            method = self.continual.method
            kept = {"replay": method.state_dict()} if isinstance(method, ExperienceReplay) else {}
            matrix = self.continual.finish().rows
            metrics = {
                name: statistics.median(logged(curves, name)) for name in ("diversity", "gradient_ratio")
            }
        data, earlier = (
            self.task_split.data,
            self._start.get("trained_images", torch.zeros(0, dtype=torch.int64)),
        )
        if self._start:
            kept["test_images_trained_on"] = int(torch.isin(marks(data.x_test), earlier).sum())
        return kept | {
            "classes": list(data.class_names),
            "trained_images": torch.cat([earlier, marks(data.x_train)]).unique(),
            "backbone": self._backbone_facts(),
            "class_order": self.task_split.class_order,
            "metrics": metrics,
            "notes": self.notes,
            "energy": {name: value for name, value in self.energy.state_dict().items() if name != SCATTER},
            "accuracy_matrix": matrix,
        }

    def load_model(self, model: State) -> Self:
        self._require_backbone_of(model)
        if "classes" in model and len(model["classes"]) != self.sizes["classes"]:  # it went on from another
            self._take(self._energy_for(len(model["classes"])), len(model["classes"]))
        unkept = {name: value for name, value in self.energy.state_dict().items() if name == SCATTER}
        return super().load_model(model | {"energy": model["energy"] | unkept})

    @torch.no_grad()
    def label_energies(self, pixels: Tensor) -> Tensor:
        """The `(N, classes)` energies of uint8 `(N, C, H, W)` images, on the CPU."""
        if pixels.dtype != torch.uint8 or pixels.shape[1:] != tuple(self.sizes["image_shape"]):
            raise InputError(
                f"images must be uint8, each of shape {tuple(self.sizes['image_shape'])}, "
                f"not {pixels.dtype} of shape {tuple(pixels.shape[1:])}"
            )
        labels, training = torch.arange(self.sizes["classes"], device=self.device), self.energy.training
        energies = torch.empty(len(pixels), len(labels))
        self.energy.eval()
        try:
            for start in range(0, len(pixels), IMAGE_BATCH):
                x = pixels[start : start + IMAGE_BATCH].to(self.device).permute(0, 2, 3, 1).contiguous()
                energies[start : start + IMAGE_BATCH] = self.energy(
                    to_unit_range(x), labels.expand(len(x), -1)
                )
        finally:
            self.energy.train(training)
        return energies

    # Going on from a trained model, to further classes.

    def start_from(self, model: State) -> None:
        """The weights follow in `datamodule`, once the further classes are known."""
        if "accuracy_matrix" not in model:
            raise InputError("it is no continual run")
        earlier, ours = model["hyper_parameters"], self.parts["energy"]
        if (shape := tuple(earlier["sizes"]["image_shape"])) != tuple(self.sizes["image_shape"]):
            raise InputError(f"its images had the shape {shape}, and these have {self.sizes['image_shape']}")
        self._require_backbone_of(model)
        theirs = earlier.get("parts", self.parts)["energy"]
        # Of our energies' settings, all but the ridge say what the weights mean.
        binding = ours["_target_"].startswith("ebmlab.") and not (self.closed_form and self._backbones)
        for key in ("_target_", *(sorted(ours.keys() & theirs.keys() - {"ridge"}) if binding else ())):
            if theirs[key] != ours[key]:
                raise InputError(f"it has energy.{key}={theirs[key]}, and this run has {ours[key]}")
        weights = dict(model["energy"])
        if self.closed_form:
            if "scatter" not in model:
                raise InputError("an earlier ebmlab left the covariance out of its model.pt: train it again")
            weights[SCATTER] = unpacked(model["scatter"])
        self._energy_for(len(model["coding"]["classes"])).load_state_dict(weights)  # to refuse other sizes
        self._start = model | {"energy": weights, "scatter": None}
        self.notes = list(model["notes"])

    def preprocessing(self, dataset: LabelledImages) -> Preprocessing:
        preprocessing, earlier = super().preprocessing(dataset).copy(), self._start.get("coding", {})
        preprocessing["classes"] = list(dict.fromkeys([*earlier.get("classes", ()), *dataset.class_names]))
        if ranges := preprocessing.get("pixel_ranges", {}) | earlier.get("pixel_ranges", {}):
            preprocessing["pixel_ranges"] = ranges
        return preprocessing

    def _go_on(self, split: TaskSplit, method: Method) -> TaskSplit:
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
        energy = grown(self._energy_for, self._start.pop("energy"), len(learnt), split.data.classes)
        self._take(self.initialise(energy), split.data.classes)
        return split

    def _memory_for(self, method: Method) -> State:
        """The earlier run's replay memory, if this method can go on with it."""
        if not (isinstance(method, ExperienceReplay) and (kept := self._start.get("replay"))):
            return {}
        holds_features = caches_features(self.energy, self.augment)
        fits = len(kept["memory"]) == method.capacity and kept["memory"].is_floating_point() == holds_features
        return kept if fits else {}

    def _take(self, energy: nn.Module, classes: int) -> None:
        self.energy = energy.to(self.device).train(self.training)
        self.sizes = self.hparams["sizes"] = self.sizes | {"classes": classes}

    # The energy, on a backbone or not.

    def _energy_for(self, classes: int) -> nn.Module:
        sizes = self.sizes | {"classes": classes}
        for backbone in self._backbones:
            if self._energy_is(QuadraticEnergy):
                return self.build_energy(**sizes, backbone=backbone)
            return BackboneEnergy(
                backbone, self.build_energy(**sizes | {"image_shape": (backbone.size, 1, 1)})
            )
        return self.build_energy(**sizes)

    def _energy_is(self, *kinds: type) -> bool:
        return isinstance(kind := target(self.parts["energy"], "energy"), type) and issubclass(kind, kinds)

    def _load_backbone(self, source: str) -> Backbone:
        if self._energy_is(GatedConvEnergy, ConvClassifier, FrozenTrunkEnergy) and not self._energy_is(
            QuadraticEnergy
        ):
            raise InputError(
                f"{self.parts['energy']['_target_']} has a trunk of its own. "
                "With a backbone, choose energy=quadratic, gated_mlp or softmax_mlp."
            )
        return Backbone(source, self.backbone_size)

    def _backbone_facts(self) -> State:
        return {key: getattr(one, key) for one in self._backbones for key in ("source", "side", "digest")}

    def _require_backbone_of(self, model: State) -> None:
        both = model.get("backbone", {}), self._backbone_facts()
        if any(both[0].get(key) != both[1].get(key) for key in ("side", "digest")):
            text = "{source} (weights {digest}) at experiment.backbone_size={side}"
            theirs, ours = (text.format(**facts) if facts else "no backbone" for facts in both)
            raise InputError(f"it was trained on {theirs}, and here is {ours}")


def _require_same_ranges(dataset: LabelledImages, earlier: Preprocessing) -> None:
    ranges = {"uint8": [0.0, 255.0]} | earlier.get("pixel_ranges", {})
    for kind, ends in dataset.pixel_ranges.items():
        if ranges.get(kind, [*ends]) != [*ends]:
            black, white = ranges[kind]
            raise InputError(
                f"init_from read {kind} pixels in another range: set data.pixel_range=[{black:g},{white:g}]"
            )


def _task_row(accuracies: list[float]) -> dict[str, float]:
    """A row of the accuracy matrix, as values for the curves."""
    by_task = {f"accuracy_task_{task}": value for task, value in enumerate(accuracies, 1)}
    return {"tasks_seen": float(len(accuracies)), "accuracy": AccuracyMatrix([accuracies]).final, **by_task}
