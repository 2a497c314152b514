"""`ebmlab.load` and `ebmlab predict`: a run's model, taking and giving values as the user has them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from ebmlab.bounds.tasks import TaskData
from ebmlab.control import ActionRange
from ebmlab.data.images import to_pixels
from ebmlab.data.new_images import read_new_images
from ebmlab.data.pixels import PixelReader, Range
from ebmlab.data.points import BOX
from ebmlab.energies import energy_values
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.base import Experiment
from ebmlab.experiments.bounds import Bounds
from ebmlab.experiments.continual import Continual, TrunkPretraining
from ebmlab.experiments.density import PlaneDensity
from ebmlab.experiments.images import Generation
from ebmlab.experiments.structured import Imitation, Multilabel
from ebmlab.files.atomic import require_writable, write_text
from ebmlab.files.csv_output import csv_text
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.unlabelled import Rows, read_rows
from ebmlab.learners.multilabel_baselines import Predictor
from ebmlab.metrics.plane import PlaneGrid, energies_of
from ebmlab.randomness import stream
from ebmlab.reports.console import make_console
from ebmlab.runs import stored
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.fit import is_ours, make_experiment
from ebmlab.runs.score import make_scoring
from ebmlab.scoring.chains import Chains
from ebmlab.scoring.structured import predict as argmax_of
from ebmlab.store.records import Config, Record, RunFolder

BATCH_SIZE = 256
Columns = list[tuple[str, Sequence[Any]]]  # of the table that `ebmlab predict` writes


@dataclass(frozen=True, repr=False)
class Model:
    """`module` is the trained LightningModule, in evaluation mode."""

    module: Any
    preprocessing: Preprocessing
    config: Config
    record: Record

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module.name} on {self.record.data['name']})"

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        raise NotImplementedError

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with computing(self.config, training=False), torch.no_grad():
            yield


class _OnImages(Model):
    """Images are files, a folder, or an array with its channels first or last."""

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(channels, height, width), to which other images are scaled and cropped."""
        sizes = self.module.sizes
        return tuple(sizes.get("input_shape") or sizes["image_shape"])

    def energy(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.float32]:
        return self._energies(self._read(images, pixel_range)[1])

    def _read(
        self, images: Any, pixel_range: Range | None = None, frames: Any = None
    ) -> tuple[list[str], Tensor]:
        data, (channels, height, width) = self.config["data"], self.image_shape
        known = {
            kind: (low, high) for kind, (low, high) in self.preprocessing.get("pixel_ranges", {}).items()
        }
        reader = PixelReader(
            Path("images"),
            data.get("background", "white"),
            pixel_range,
            frames or data.get("frames"),
            (width, height),
            draft=isinstance(self.module, Generation),  # as in training
            ranges=known,
            for_trained_model=True,
        )
        return read_new_images(images, reader, channels)

    def _energies(self, images: Tensor) -> NDArray[np.float32]:
        with self._computing():
            batches = (batch.to(self.module.device) for batch in images.split(BATCH_SIZE))
            return torch.cat([self._of_batch(batch).float().cpu() for batch in batches]).numpy()

    def _of_batch(self, images: Tensor) -> Tensor:
        raise NotImplementedError


class ImageModel(_OnImages):
    def sample(self, count: int = 64, **settings: float) -> NDArray[np.uint8]:
        """`(count, height, width, channels)`. Settings such as `steps` and `seed` are `evaluation.*`."""
        require_positive(count=count)
        with self._computing():
            return _channels_last(self._chains(settings).draw(self.module.energy, count))

    def denoise(self, images: Any, pixel_range: Range | None = None, **settings: float) -> NDArray[np.uint8]:
        """`(n, height, width, channels)`, at the model's size."""
        chains, (_, noisy) = self._chains(settings), self._read(images, pixel_range)
        with self._computing():
            return _channels_last(chains.denoise(self.module.energy, noisy))

    def inpaint(
        self, image: Any, mask: Any, count: int = 64, pixel_range: Range | None = None, **settings: float
    ) -> NDArray[np.uint8]:
        """That many ways to fill the part of one image that is light in the image `mask`."""
        require_positive(count=count)
        chains, (_, known), (_, masks) = (
            self._chains(settings),
            self._read(image, pixel_range),
            self._read(mask),
        )
        if len(known) != 1 or len(masks) != 1:
            raise InputError(f"inpainting takes one image and one mask, not {len(known)} and {len(masks)}")
        if (missing := masks[0].amax(0) > 127).all() or not missing.any():
            raise InputError("the mask must be white where the image is missing, and black elsewhere")
        with self._computing():
            return _channels_last(chains.inpaint(self.module.energy, known[0], missing, count))

    def _chains(self, settings: dict[str, float]) -> Chains:
        usable = [name for name in make_scoring(self.config).sample_settings if name != "samples"]  # type: ignore[attr-defined]
        if unknown := settings.keys() - {*usable}:
            raise InputError(f"{min(unknown)} has no effect on samples. These have: {', '.join(usable)}")
        chosen = stored.chosen_length(self.config, self.record)
        return make_scoring(stored.changed(self.config, chosen | settings, {})).chains(self.module)  # type: ignore[attr-defined]

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        names, images = self._read(source, **reading)
        return [("image", names), ("energy", [*self._energies(images)])]

    def _of_batch(self, images: Tensor) -> Tensor:
        return energy_values(self.module.energy, to_pixels(images))


def _channels_last(images: Tensor) -> NDArray[np.uint8]:
    return images.permute(0, 2, 3, 1).numpy()


class ImageClassifier(_OnImages):
    """Its `energy` has a column for each of `class_names`."""

    @property
    def class_names(self) -> list[str]:
        return self.preprocessing["classes"]

    def predict(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.str_]:
        return np.array(self.class_names)[self.energy(images, pixel_range).argmin(1)]

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        names, images = self._read(source, **reading)
        energies = self._energies(images)
        columns: Columns = [("image", names), ("class", [self.class_names[k] for k in energies.argmin(1)])]
        return columns + [*zip(self.class_names, energies.T, strict=True)] * scores

    def _of_batch(self, images: Tensor) -> Tensor:
        if isinstance(self.module, TrunkPretraining):
            return -self.module.classifier(images.permute(0, 2, 3, 1))
        return self.module.label_energies(images)


class _OnRows(Model):
    """Rows are a file, a DataFrame or an array, unscaled."""

    @property
    def feature_names(self) -> list[str]:
        return self.preprocessing["features"]

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        rows = read_rows(source, self.preprocessing, reading.get("decimal"))
        return [*rows.others.items(), *self._columns(rows, scores)]

    def _columns(self, rows: Rows, scores: bool) -> Columns:
        raise NotImplementedError

    def _inputs(self, rows: Any) -> NDArray[np.float32]:
        x = rescale(read_rows(rows, self.preprocessing).x, self.preprocessing)
        if len(unsound := np.argwhere(~np.isfinite(x))):
            row, column = unsound[0] + 1
            raise InputError(f"row {row}, column {column} is missing, infinite or too large for float32")
        return x


class PlaneModel(_OnRows):
    def energy(self, points: Any) -> NDArray[np.float64]:
        """Minus the log density, in the data's units. It is infinite outside the training box."""
        x, (grid, surface) = torch.from_numpy(self._inputs(points)), self._surface()
        with self._computing():
            values = energies_of(self.module.energy, x.clamp(*BOX), self.module.device)
        values += grid.log_partition(surface) + np.log(self.preprocessing["scale"]).sum()
        return values.masked_fill((x != x.clamp(*BOX)).any(1), torch.inf).numpy()

    def sample(self, count: int = 1000, seed: int = 0) -> NDArray[np.float64]:
        """Exact draws from the density on the `evaluation.grid`."""
        require_positive(count=count)
        grid, surface = self._surface()
        points = grid.sample(surface, count, stream(seed, "grid samples")).numpy()
        return points * self.preprocessing["scale"] + self.preprocessing["shift"]

    def _surface(self) -> tuple[PlaneGrid, Tensor]:
        grid = PlaneGrid(BOX, make_scoring(self.config).grid)  # type: ignore[attr-defined]
        with self._computing():
            return grid, grid.energies(self.module.energy, self.module.device)

    def _columns(self, rows: Rows, scores: bool) -> Columns:
        return [("energy", [*self.energy(rows.x)])]


class MultilabelModel(_OnRows):
    @property
    def label_names(self) -> list[str]:
        return self.preprocessing["labels"]

    def predict_proba(self, rows: Any) -> NDArray[np.floating]:
        x = self._inputs(rows)
        if self.module.is_baseline:
            fitted = self.module.trained["fitted"]
            return np.asarray(getattr(fitted, "probabilities", fitted)(x), np.float64)
        with self._computing():
            return argmax_of(self.module, x)

    def predict(self, rows: Any) -> NDArray[np.int64]:
        return (self.predict_proba(rows) > 0.5).astype(np.int64)

    def _columns(self, rows: Rows, scores: bool) -> Columns:
        values = self.predict_proba(rows.x) if scores else self.predict(rows.x)
        return [*zip(self.label_names, values.T, strict=True)]


class PolicyModel(_OnRows):
    def predict(self, observations: Any) -> NDArray[np.float64]:
        """Actions in the environment's units. One observation, as a vector, gives one action."""
        if not isinstance(observations, str | PathLike) and np.ndim(observations) == 1:
            return self.predict([observations])[0]
        with self._computing():
            actions = argmax_of(self.module, self._inputs(observations))
        return ActionRange(self.preprocessing["action_low"], self.preprocessing["action_high"]).from_unit(
            actions
        )

    def _columns(self, rows: Rows, scores: bool) -> Columns:
        return [(f"action {i}", values) for i, values in enumerate(self.predict(rows.x).T)]


class JointModel(_OnRows):
    def energy(self, x: Any, y: ArrayLike) -> NDArray[np.float32]:
        with self._computing():
            return self._on_cpu(torch.from_numpy(self._inputs(x)), torch.as_tensor(y).float()).numpy()

    def predict(self, x: Any) -> NDArray[np.float32]:
        rows = torch.from_numpy(self._inputs(x))
        with self._computing():
            return TaskData.minimiser(self.preprocessing["target"], self._on_cpu, rows).numpy()

    def _on_cpu(self, x: Tensor, y: Tensor) -> Tensor:
        return self.module.energy(x.to(self.module.device), y.to(self.module.device)).cpu()

    def _columns(self, rows: Rows, scores: bool) -> Columns:
        return [("y", [*self.predict(rows.x)])]


MODELS: dict[type[Experiment[Any]], type[Model]] = {
    Generation: ImageModel,
    Continual: ImageClassifier,
    TrunkPretraining: ImageClassifier,
    PlaneDensity: PlaneModel,
    Multilabel: MultilabelModel,
    Imitation: PolicyModel,
    Bounds: JointModel,
}


def load(run: str | PathLike[str], *overrides: str) -> Any:
    """The model of a finished run's folder; for a LightningModule of your own, that module.

    Overrides such as `device=cpu` and `data.path=...` are those of `ebmlab evaluate`.
    """
    folder, record, config = stored.open_run(path := Path(run))
    config = stored.changed(config, {}, stored.changes_in(config, overrides)) if overrides else config
    with stored.explained(path):
        return restored(folder, record, config)


def restored(folder: RunFolder, record: Record, config: Config) -> Any:
    """The model of a run that has been trained, though perhaps not yet scored."""
    with isolate_rng(include_cuda=torch.cuda.is_initialized()):
        model = stored.read_model(folder, record, config)
        module = make_experiment(config, model["hyper_parameters"]["sizes"] if is_ours(config) else {})
        if isinstance(module, Experiment):
            module.load_model(model).trained = model
        else:
            module.on_load_checkpoint(model)
            module.load_state_dict(model["state_dict"])
        if isinstance(module, Multilabel) and module.is_baseline:
            module.trained["fitted"] = _baseline(module, config, record)
    module.to(device_of(config)).eval()
    kind = next((kind for experiment, kind in MODELS.items() if isinstance(module, experiment)), None)
    return kind(module, model["coding"], config, record) if kind else module


def _baseline(module: Multilabel, config: Config, record: Record) -> Any:
    """Format 1 kept only what it predicted, as does a user's own baseline."""
    if arrays := module.trained.get("predictor"):
        return Predictor.of(**{name: array.numpy() for name, array in arrays.items()})
    data: Any = stored.training_data(config, record)
    data = module.examples(data)
    fitted = module.energy.fit(data.x_train, data.y_train, module.seed)  # type: ignore[operator]
    if not np.array_equal(np.asarray(fitted(data.x_test), bool), module.trained["test_predictions"]):
        raise InputError("fitted again, this baseline predicts other labels than it did. Train it again.")
    return fitted


def predict(
    run: Path, source: Path, overrides: Sequence[str], output: Path | None, scores: bool, **reading: Any
) -> int:
    """Write a line for each row or image of `source`. `reading` has `pixel_range`, `frames` and `decimal`."""
    if output:
        require_writable((output := output.expanduser().absolute()).parent, "-o ")
        if output.is_dir() or (output.exists() and source.exists() and output.samefile(source)):
            raise InputError(
                f"-o {output} is {'a folder' if output.is_dir() else 'the input'}: name a new file"
            )
    if not isinstance(model := load(run, *overrides), Model):
        raise InputError(
            f"{run} holds your own module, whose inputs only you know: use ebmlab.load in Python"
        )
    reading = {name: value for name, value in reading.items() if value}
    usable = {"pixel_range", "frames"} if isinstance(model, _OnImages) else {"decimal"}
    usable |= {"scores"} if isinstance(model, ImageClassifier | MultilabelModel) else set()
    if unused := {*reading, *["scores"] * scores} - usable:
        raise InputError(f"--{min(unused).replace('_', '-')} has no effect on a {model.module.name} run")
    names, columns = zip(*model.table(source, scores, **reading), strict=True)
    text = csv_text([names, *zip(*columns, strict=True)])
    if output:
        write_text(output, text)
        make_console(stderr=True).print(f"{len(columns[0]):,} rows in {output}", soft_wrap=True)
    else:
        print(text, end="")
    return 0
