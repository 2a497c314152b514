"""This module scores an image energy by the quality of its samples and by how it ranks real images."""

import copy
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import AfterValidator
from torch import Tensor, nn

from ebmlab.accel.precision import Precision, resolve_precision
from ebmlab.data.images import PIXEL_RANGE, ImageSet, check_size, to_pixels
from ebmlab.diversity import capture_features, theta
from ebmlab.energies import energy_values
from ebmlab.errors import DivergenceError, InputError, require_positive
from ebmlab.experiments.images import Generation, tile
from ebmlab.files.arrays import digest
from ebmlab.metrics.distances import Moments, kernel_distance, precision_recall, warn_if_few
from ebmlab.metrics.extractors import Extractor, load_extractor
from ebmlab.metrics.images import (
    OUTLIERS,
    auroc,
    bits_per_dimension,
    cached_features,
    cached_moments,
    check_copying,
    dequantise,
    digit_histogram,
    discrimination_log_loss,
    relative_variety,
)
from ebmlab.randomness import stream
from ebmlab.sampling import AnnealedLangevin, Langevin, PartitionEstimate, estimate_log_partition
from ebmlab.scoring import (
    DENSITY_ARGUMENTS,
    HIGHER,
    LOWER,
    Examples,
    Picture,
    Scores,
    Scoring,
    with_training_facts,
)
from ebmlab.scoring.chains import BATCH_SIZE, Chains
from ebmlab.scoring.outliers import Choice, outlier_sets
from ebmlab.store.records import COLLAPSED, COLLAPSED_VARIETY, Metric

MAX_SAMPLES = 100_000
MAX_OUTLIERS = 2000
MAX_CHAINS = 1024
MAX_SHOWN = 4096  # images in one picture
MAX_PAIRED = 10_000  # images for the scores that visit every pair
LEAPFROG_STEPS = 10  # at each level of annealed importance sampling
NEIGHBOURS = 3  # the k of precision and recall
SUSPECTS = 8  # the samples nearest to training images, which are pictured
SHOWN_NEIGHBOURS = 7  # the training images beside each of those
MULTIPLES = (1, 3, 10)  # of the chains' length
PRESENT_SHARE = 0.02  # A digit is present if at least this share of the samples show it.
FEW_EFFECTIVE_CHAINS = 0.25  # as a share of the chains


def _stored_precision(precision: str | None) -> str | None:
    """Resolve `auto` before the config is stored. float32 becomes None, so that it has one spelling."""
    return "bfloat16" if resolve_precision(precision or "float32") == "bfloat16" else None


@dataclass(frozen=True)
class ImageScoring(Scoring[Generation, ImageSet]):
    """Draws fresh samples and scores them. configs/module/images.yaml explains each setting."""

    model_class: ClassVar = "ebmlab.inference.images.ImageModel"
    metric_arguments: ClassVar[tuple[str, ...]] = DENSITY_ARGUMENTS

    provenance: ClassVar = ("weights", "weights_url")
    thorough: ClassVar = {"likelihood": True}
    # These are the settings that affect `ebmlab sample`.
    sample_settings: ClassVar[tuple[str, ...]] = (
        "samples",
        "steps",
        "step_size",
        "noise",
        "grad_clip",
        "blur",
        "annealing",
        "first_blur",
        "start",
        "denoising",
        "seed",
    )

    extractor: str = "inception"
    weights: Path | None = None
    weights_url: str | None = None
    extractor_precision: Annotated[Precision | None, AfterValidator(_stored_precision)] = None
    split: Literal["test", "validation"] = "test"
    samples: int = 10000
    steps: int = 256
    step_size: float = 10.0
    noise: float | Literal["tied"] = 0.005
    grad_clip: float | None = 0.03
    seed: int | None = None
    held_out: int | None = None
    floor_draws: int = 1
    copy_samples: int = 400
    snapshot_samples: int = 2000
    likelihood: bool = False
    likelihood_chains: int = 32
    likelihood_levels: int = 500
    ood: Choice = None
    step_choices: tuple[int, ...] = ()
    long_samples: int | None = 2000
    blur: float | None = None
    annealing: int = 0
    first_blur: float = 4.0
    start: Literal["mean", "gaussian"] = "mean"
    denoising: int = 1
    data_dir: Path = Path()  # The run supplies this.

    def __post_init__(self) -> None:
        counts = (
            "samples",
            "held_out",
            "copy_samples",
            "snapshot_samples",
            "long_samples",
            "likelihood_levels",
        )
        limits = dict.fromkeys(counts, MAX_SAMPLES) | {"likelihood_chains": MAX_CHAINS}
        for name, limit in limits.items():
            count = getattr(self, name)
            if count is not None and not 2 <= count <= limit:
                raise InputError(f"{name} must be from 2 to {limit}, not {count}")
        require_positive(floor_draws=self.floor_draws)
        self._sampler(self.steps, "auto")  # Its constructor checks the chains' settings.
        if any(steps < 1 for steps in (self.steps, *self.step_choices)):
            raise InputError("steps and step_choices must be positive")
        if self.blur is None and (self.annealing or self.start != "mean"):
            raise InputError(
                "annealing and start need blur, the noise in the images that the energy describes"
            )
        if self.blur is not None and (self.noise, self.grad_clip) != ("tied", None):
            raise InputError(
                "chains with blur have noise=tied and grad_clip=null, and would ignore any other"
            )

    def metrics(self, module: Generation, data: ImageSet) -> dict[str, Metric]:
        name = self.extractor
        metrics = {f"fid_{name}": LOWER, f"fid_{name}_buffer": LOWER, f"fid_{name}_floor": Metric()}
        if self.floor_draws > 1:
            metrics[f"fid_{name}_floor_sd"] = Metric()
        if self.long_samples:
            metrics |= {f"fid_{name}_{multiple}x": LOWER for multiple in MULTIPLES}
        if self.step_choices:
            metrics["chain_steps"] = Metric(unit="steps")
        metrics |= {f"kid_{name}": LOWER, f"precision_{name}": HIGHER, f"recall_{name}": HIGHER}
        if self._reads_digits(data):
            metrics |= {"digits_present": HIGHER, "rarest_digit_share": HIGHER}
        metrics |= {"sample_variety": Metric(), "copied_share": LOWER, "nearest_distance_ratio": Metric()}
        metrics |= {f"auroc_{outliers}": HIGHER for sets in outlier_sets(self.ood) for outliers in sets}
        if self.likelihood:
            metrics["bits_per_dimension"] = Metric(unit="bits, optimistic", better="lower")
            metrics["effective_sample_size"] = Metric(unit="chains")
        metrics |= {"nll": Metric(unit="nats"), "diversity": Metric(), "gradient_ratio": Metric()}
        return metrics | {"selected_step": Metric(unit="steps")}

    def check(self, module: Generation, data: ImageSet) -> str:
        lengths = len(self.step_choices) + (len(MULTIPLES) if self.long_samples else 0)
        count = max(self.samples, self.snapshot_samples, lengths * self._long_chain_count)
        check_size(f"a set of {count:,} samples", count * data.train[0].numel())
        if self.floor_draws > 1 and self.floor_draws * self.samples > len(data.train):
            raise InputError(f"floor_draws × samples is more than the {len(data.train):,} training images")
        if self.start == "gaussian" and not hasattr(module.sampler, "denoise"):
            raise InputError("start=gaussian needs sampler=annealed, with which a run stores that Gaussian")
        extractor = self._extractor()
        dimensions = extractor(data.train[:2], module.device).shape[1]
        warn_if_few(min(self.samples, len(self._held_out(data))), dimensions)
        # The user's outliers are hashed too, so that editing them scores the run again.
        _, own = outlier_sets(self.ood)
        outliers = [digest(images.read(data, self.data_dir)) for images in own.values()]
        return "+".join([extractor.weights_digest, *outliers])

    def examples(self, module: Generation, data: ImageSet, split: str) -> Examples:
        return Examples(data.train.permute(0, 2, 3, 1), getattr(data, split).permute(0, 2, 3, 1))

    @torch.no_grad()
    def score(self, module: Generation, data: ImageSet, cache_dir: Path) -> Scores:
        energy = module.energy
        held_out = self._held_out(data)
        extractor = self._extractor()
        steps = self._best_steps(module, extractor, data, cache_dir) if self.step_choices else self.steps
        chains = self.chains(module, steps)
        fresh = chains.draw(energy, self.samples)
        buffer = module.trained["buffer"][: self.samples]
        train = data.train
        scores = Scores({})
        self._add_samples(scores, module, data, chains, fresh)
        scores.pictures["chains"] = chains.strips(energy)
        floor = f"{min(len(fresh), len(train)):,} real training images"
        if self.floor_draws > 1:
            floor += f", as the mean over {self.floor_draws} disjoint sets"
        scores.notes.append(
            f"Fréchet distances are in the {self.extractor} extractor's features, to {len(held_out):,} "
            f"{self.split} images. Fresh: {chains.describe(len(fresh), self.step_choices)}. "
            f"Buffer: the last {len(buffer):,} training samples. Floor: {floor}."
        )
        if extractor.note:
            scores.notes.append(extractor.note)
        if not extractor.published_weights:
            scores.caveats.append(f"{self.extractor} weights that are not the published file")

        real = train[: self.floor_draws * len(fresh)]
        reference = _add_distances(
            scores, extractor, _Compared(fresh, buffer, real, held_out), cache_dir, module.device
        )
        if self.long_samples:
            self._add_lengths(scores, energy, chains, extractor, reference)
        if self.step_choices:
            scores.metrics["chain_steps"] = steps
        if self._reads_digits(data):
            _add_digits(scores, fresh)
        _add_variety(scores, fresh, held_out)
        _add_copying(scores, fresh[: self.copy_samples], held_out, train)
        inliers = _fixed_subset(held_out, min(self.samples, MAX_OUTLIERS))
        ours, own = outlier_sets(self.ood)
        _add_outliers(scores, energy, inliers, ours, module.device)
        for name, images in own.items():
            _add_own_outliers(scores, energy, held_out, name, images.read(data, self.data_dir), module.device)
        if self.likelihood:
            generator = stream(chains.seed, "annealing")
            partition = estimate_log_partition(
                energy,
                chains.centre.shape,
                PIXEL_RANGE,
                self.likelihood_chains,
                self.likelihood_levels,
                LEAPFROG_STEPS,
                generator,
                module.device,
            )
            _add_likelihood(scores, energy, held_out, partition, module.device)
        _add_discrimination(scores, energy, fresh, held_out, module.feature_layer, module.device)
        if "snapshots" in module.trained:
            scores.arrays["snapshots"] = self._score_snapshots(module, chains, extractor, reference)
        scores.metrics["selected_step"] = module.trained["selected_step"]
        return with_training_facts(scores, module.trained)

    def sample(self, module: Generation) -> Scores:
        """Draw the samples and the chains' strips that `ebmlab sample` writes."""
        chains = self.chains(module)
        energy = module.energy
        scores = grid_and_array("samples", chains.draw(energy, self.samples).permute(0, 2, 3, 1).numpy())
        scores.notes.append(f"{chains.describe(self.samples)}. The strips' columns are Langevin steps.")
        scores.pictures["chains"] = chains.strips(energy)
        return scores

    def _add_samples(
        self, scores: Scores, module: Generation, data: ImageSet, chains: Chains, fresh: Tensor
    ) -> None:
        """Picture the first of the `fresh` samples that `chains` drew."""
        scores.pictures["samples"] = Picture(tile(fresh[:64], 8))

    def _best_steps(self, module: Generation, extractor: Extractor, data: ImageSet, cache_dir: Path) -> int:
        """Return the length among `step_choices` whose samples are nearest to the validation images."""
        reference = cached_moments(self._held_out(data, "validation"), extractor, cache_dir, module.device)
        chains = self.chains(module)
        drawn = chains.at_lengths(
            module.energy, self._long_chain_count, self.step_choices, "choice of length"
        )
        return min(drawn, key=lambda steps: _distance(reference, drawn[steps], extractor, module.device))

    def _add_lengths(
        self, scores: Scores, energy: nn.Module, chains: Chains, extractor: Extractor, reference: Moments
    ) -> None:
        """Score longer chains, which show whether the samples stay on the data."""
        steps = chains.sampler.steps
        count = self._long_chain_count
        key = f"fid_{extractor.name}"
        lengths = [multiple * steps for multiple in MULTIPLES]
        drawn = chains.at_lengths(energy, count, [*lengths, *self.step_choices], "long chains")
        distances = {length: _distance(reference, x, extractor, chains.device) for length, x in drawn.items()}
        scores.metrics |= {f"{key}_{multiple}x": distances[multiple * steps] for multiple in MULTIPLES}
        scores.arrays["lengths"] = {
            "steps": np.array(list(distances)),
            key: np.array(list(distances.values())),
        }
        shown = torch.stack([drawn[length][:16] for length in lengths], 1)
        columns = [f"{multiple}×" for multiple in MULTIPLES] * 2
        scores.pictures["long_chains"] = Picture(tile(shown.flatten(0, 1), len(columns)), columns)
        scores.notes.append(
            f"Distances at 1, 3 and 10 times the length follow {count:,} other chains, which go on at their "
            "final step size and noise. Fewer samples give larger distances."
        )

    def _score_snapshots(
        self, module: Generation, chains: Chains, extractor: Extractor, reference: Moments
    ) -> dict[str, NDArray[Any]]:
        """Return each snapshot's share of training and its Fréchet distance. All use the same noise."""
        snapshots = module.trained["snapshots"]
        energy = copy.deepcopy(module.energy)
        distances = []
        for weights in snapshots.values():
            energy.load_state_dict(weights)
            drawn = chains.draw(energy, self.snapshot_samples)
            distances.append(_distance(reference, drawn, extractor, module.device))
        return {
            "share": np.array(list(snapshots)) / module.steps,
            f"fid_{self.extractor}": np.array(distances),
        }

    @property
    def _long_chain_count(self) -> int:
        """Return how many chains are scored at several lengths."""
        return min(self.samples, self.long_samples or self.samples)

    def _held_out(self, data: ImageSet, split: str | None = None) -> Tensor:
        images = getattr(data, split or self.split)
        return _fixed_subset(images, self.held_out) if self.held_out else images

    def _reads_digits(self, data: ImageSet) -> bool:
        return self.extractor == "digits" or getattr(data, "digits", False)

    def _extractor(self) -> Extractor:
        weights = self.weights and self.weights.expanduser()
        return load_extractor(
            self.extractor, weights, self.weights_url, self.extractor_precision or "float32"
        )

    def _sampler(self, steps: int, backend: Any) -> Langevin | AnnealedLangevin:
        if self.blur is None:
            return Langevin(steps, self.step_size, self.noise, self.grad_clip, PIXEL_RANGE, backend)
        return AnnealedLangevin(
            steps, self.step_size, self.blur, self.annealing, self.first_blur, self.denoising, PIXEL_RANGE
        )

    def chains(self, module: Generation, steps: int | None = None) -> Chains:
        """Set up fresh chains with these settings. `steps` replaces their length."""
        backend = module.parts["sampler"].get("backend")
        sampler = self._sampler(steps or self.steps, backend if backend in ("torch", "compiled") else "auto")
        seed = module.seed if self.seed is None else self.seed
        centre = module.trained.get("mean_image", torch.zeros(module.sizes["input_shape"]))
        if self.start == "mean":
            return Chains(sampler, centre.cpu(), seed, module.device)
        if "components" not in module.trained:
            raise InputError("this run stored no principal components, which evaluation.start=gaussian needs")
        return Chains(sampler, centre.cpu(), seed, module.device, module.trained["components"].cpu())


def grid_and_array(name: str, images: NDArray[np.uint8]) -> Scores:
    """Return `(n, height, width, channels)` images as the picture and the array to write."""
    return Scores({}, pictures={name: square_grid(images)}, arrays={name: {"images": images}})


def square_grid(images: NDArray[np.uint8]) -> Picture:
    """Arrange the first `MAX_SHOWN` of `(n, height, width, channels)` images in a square."""
    shown = torch.from_numpy(images[:MAX_SHOWN]).permute(0, 3, 1, 2)
    return Picture(tile(shown, math.ceil(math.sqrt(len(shown)))))


class _Compared(NamedTuple):
    """Holds three sets of images, and the held-out images that each is compared with."""

    fresh: Tensor
    buffer: Tensor
    train: Tensor
    held_out: Tensor


def _distance(reference: Moments, images: Tensor, extractor: Extractor, device: torch.device) -> float:
    return reference.distance(Moments.of(extractor(images, device)))


def _fixed_subset(rows: Tensor, count: int) -> Tensor:
    """Choose the same rows in every run. They are shuffled, as MNIST's first test images are its cleanest."""
    return rows[torch.randperm(len(rows), generator=stream(0, "held-out rows"))[:count]]


def _add_distances(
    scores: Scores, extractor: Extractor, sets: _Compared, cache_dir: Path, device: torch.device
) -> Moments:
    """Add the scores in the extractor's features, and return the moments of the held-out images."""
    fresh, buffer, train, held_out = sets
    reference = cached_features(held_out, extractor, cache_dir, device)
    real = cached_features(train, extractor, cache_dir, device)
    ours = extractor(fresh, device)
    moments = Moments.of(reference)
    for suffix, features in (("", ours), ("_buffer", extractor(buffer, device))):
        scores.metrics[f"fid_{extractor.name}{suffix}"] = moments.distance(Moments.of(features))
    floors = [moments.distance(Moments.of(draw)) for draw in real.split(len(fresh))]
    scores.metrics[f"fid_{extractor.name}_floor"] = statistics.fmean(floors)
    if len(floors) > 1:
        scores.metrics[f"fid_{extractor.name}_floor_sd"] = statistics.stdev(floors)

    reference = _fixed_subset(reference, min(len(fresh), MAX_PAIRED))
    scores.metrics |= _pairwise_scores(extractor.name, ours[: len(reference)], reference)
    scores.details.setdefault("real_images", {}).update(
        _pairwise_scores(extractor.name, real[: len(reference)], reference)
    )
    return moments


def _pairwise_scores(name: str, features: Tensor, reference: Tensor) -> dict[str, float]:
    """Return the scores that compare every pair of images: the kernel distance, precision and recall."""
    precision, recall = precision_recall(features, reference, min(NEIGHBOURS, len(features) - 1))
    kid = kernel_distance(features, reference)
    return {f"kid_{name}": kid, f"precision_{name}": precision, f"recall_{name}": recall}


def _add_variety(scores: Scores, fresh: Tensor, held_out: Tensor) -> None:
    scores.metrics["sample_variety"] = relative_variety(fresh, held_out)
    if scores.metrics["sample_variety"] < COLLAPSED_VARIETY:
        scores.collapsed = COLLAPSED


def _add_digits(scores: Scores, fresh: Tensor) -> None:
    shares = digit_histogram(fresh)
    scores.metrics["digits_present"] = int((shares >= PRESENT_SHARE).sum())
    scores.metrics["rarest_digit_share"] = float(shares.min())
    scores.details["digit_histogram"] = shares.tolist()


def _add_copying(scores: Scores, fresh: Tensor, held_out: Tensor, train: Tensor) -> None:
    """Add how closely the samples copy training images, and picture the closest ones."""
    found = check_copying(fresh, _fixed_subset(held_out, len(fresh)), train)
    scores.metrics |= {"copied_share": found.share, "nearest_distance_ratio": found.distance_ratio}
    scores.details.setdefault("real_images", {})["copied_share"] = found.held_out_share
    if found.flagged:
        scores.notes.append("Some runs' samples copy training images: see copied_share and nearest.png.")
        scores.caveats.append("samples that copy training images")
    suspects = found.closeness.argsort(stable=True)[:SUSPECTS]
    rows = torch.cat([fresh[suspects, None], train[found.neighbours[suspects, :SHOWN_NEIGHBOURS]]], 1)
    columns = ["sample", *map(str, range(1, rows.shape[1]))]
    scores.pictures["nearest"] = Picture(tile(rows.flatten(0, 1), len(columns)), columns)


def _add_discrimination(
    scores: Scores,
    energy: nn.Module,
    fresh: Tensor,
    held_out: Tensor,
    layer: str | None,
    device: torch.device,
) -> None:
    """Add how well the energy tells real images from samples, and the diversity ϑ of its features."""
    energies = []
    features = []
    for batch in held_out.split(BATCH_SIZE):
        with capture_features(energy, layer) as captured:
            energies.append(_image_energies(energy, batch, device))
        features.append(captured[-1].flatten(1).cpu())
    scores.metrics["nll"] = discrimination_log_loss(
        torch.cat(energies), _image_energies(energy, fresh, device)
    )
    scores.metrics["diversity"] = float(theta(torch.cat(features)))


def _add_outliers(
    scores: Scores, energy: nn.Module, held_out: Tensor, names: list[str], device: torch.device
) -> None:
    """Add the AUROC against each of our outlier sets, which are made from the held-out images."""
    usual = _image_energies(energy, held_out, device)
    for name in names:
        outliers = OUTLIERS[name](held_out, stream(0, f"{name} outliers"))
        scores.metrics[f"auroc_{name}"] = auroc(usual, _image_energies(energy, outliers, device))


def _add_own_outliers(
    scores: Scores, energy: nn.Module, held_out: Tensor, name: str, outliers: Tensor, device: torch.device
) -> None:
    """Add the AUROC against a user's outliers, and picture those that the energy finds likeliest."""
    usual = _image_energies(energy, held_out, device)
    unusual = _image_energies(energy, outliers, device)
    scores.metrics[f"auroc_{name}"] = auroc(usual, unusual)
    scores.pictures[f"ood_{name}"] = Picture(tile(outliers[unusual.argsort(stable=True)[:64]], 8))
    scores.notes.append(
        f"auroc_{name} is for {len(outliers):,} images against {len(held_out):,} held-out ones. "
        f"ood_{name}.png has those of lowest energy, as the model got them."
    )


def _add_likelihood(
    scores: Scores, energy: nn.Module, held_out: Tensor, partition: PartitionEstimate, device: torch.device
) -> None:
    """Add the bits per dimension of the held-out images, given an estimate of the partition function."""
    generator = stream(0, "dequantisation")
    chains = len(partition.log_weights)
    energies = _energies(energy, (dequantise(x, generator) for x in held_out.split(BATCH_SIZE)), device)
    dimensions = math.prod(held_out.shape[1:])
    scores.metrics["bits_per_dimension"] = bits_per_dimension(energies, partition.log_partition, dimensions)
    scores.metrics["effective_sample_size"] = partition.effective_sample_size
    scores.details["annealing"] = {
        "log_partition": partition.log_partition,
        "acceptance_rate": partition.acceptance_rate,
    }
    scores.notes.append(
        f"bits_per_dimension is an optimistic estimate: annealed importance sampling, here with {chains} "
        f"chains, tends to miss mass. It is for exp(-E) on {len(held_out):,} dequantised images, where "
        "the uniform density gets 8."
    )
    if partition.effective_sample_size < FEW_EFFECTIVE_CHAINS * chains:
        scores.notes.append("Few annealed chains carry the weight: raise evaluation.likelihood_levels.")


def _image_energies(energy: nn.Module, images: Tensor, device: torch.device) -> Tensor:
    return _energies(energy, map(to_pixels, images.split(BATCH_SIZE)), device)


def _energies(energy: nn.Module, batches: Iterable[Tensor], device: torch.device) -> Tensor:
    energies = torch.cat([energy_values(energy, batch.to(device)).cpu() for batch in batches])
    if energies.isnan().any():
        raise DivergenceError("the trained energy is not a number on some images")
    return energies
