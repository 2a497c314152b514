"""Scoring an energy on images: fresh chains, their distance from real images, and the energy's own view."""

import copy
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ebmlab.data.images import PIXEL_RANGE, ImageSet, check_size, to_pixels
from ebmlab.diversity import capture_features, theta
from ebmlab.energies import energy_values
from ebmlab.errors import DivergenceError, InputError, require_positive
from ebmlab.experiments.images import Generation, Images, tile, without_labels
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

MAX_SAMPLES, MAX_OUTLIERS, MAX_CHAINS, MAX_SHOWN = 100_000, 2000, 1024, 4096
MAX_PAIRED = 10_000  # for scores that visit every pair of images
LEAPFROG_STEPS, NEIGHBOURS, SUSPECTS, SHOWN_NEIGHBOURS = 10, 3, 8, 7
MULTIPLES = (1, 3, 10)  # of the chains' length
PRESENT_SHARE = 0.02
FEW_EFFECTIVE_CHAINS = 0.25  # as a share of the chains


@dataclass(frozen=True)
class ImageScoring(Scoring[Generation, Images]):
    """configs/module/images.yaml explains each setting."""

    model_class: ClassVar = "ebmlab.inference.images.ImageModel"
    metric_arguments: ClassVar = DENSITY_ARGUMENTS

    provenance: ClassVar = ("weights", "weights_url")
    thorough: ClassVar = {"likelihood": True}
    sample_settings: ClassVar = (
        *("samples", "steps", "step_size", "noise", "grad_clip"),
        *("blur", "annealing", "first_blur", "start", "denoising", "seed"),
    )

    extractor: str = "inception"
    weights: Path | None = None
    weights_url: str | None = None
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
    data_dir: Path = Path()  # the run gives it

    def __post_init__(self) -> None:
        counts = (
            "samples",
            "held_out",
            "copy_samples",
            "snapshot_samples",
            "long_samples",
            "likelihood_levels",
        )
        for name, most in (dict.fromkeys(counts, MAX_SAMPLES) | {"likelihood_chains": MAX_CHAINS}).items():
            if (count := getattr(self, name)) is not None and not 2 <= count <= most:
                raise InputError(f"{name} must be from 2 to {most}, not {count}")
        require_positive(floor_draws=self.floor_draws)
        if min(self._sampler(self.steps, "auto").steps, *self.step_choices, 1) < 1:
            raise InputError("steps and step_choices must be positive")
        if self.blur is None and (self.annealing or self.start != "mean"):
            raise InputError(
                "annealing and start need blur, the noise in the images that the energy describes"
            )
        if self.blur is not None and (self.noise, self.grad_clip) != ("tied", None):
            raise InputError(
                "chains with blur have noise=tied and grad_clip=null, and would ignore any other"
            )

    def metrics(self, module: Generation, dataset: Images) -> dict[str, Metric]:
        name = self.extractor
        metrics = {f"fid_{name}": LOWER, f"fid_{name}_buffer": LOWER, f"fid_{name}_floor": Metric()}
        if self.floor_draws > 1:
            metrics[f"fid_{name}_floor_sd"] = Metric()
        metrics |= {f"fid_{name}_{multiple}x": LOWER for multiple in MULTIPLES if self.long_samples}
        metrics |= {"chain_steps": Metric(unit="steps")} if self.step_choices else {}
        metrics |= {f"kid_{name}": LOWER, f"precision_{name}": HIGHER, f"recall_{name}": HIGHER}
        if self._reads_digits(without_labels(dataset)):
            metrics |= {"digits_present": HIGHER, "rarest_digit_share": HIGHER}
        metrics |= {"sample_variety": Metric(), "copied_share": LOWER, "nearest_distance_ratio": Metric()}
        metrics |= {f"auroc_{outliers}": HIGHER for sets in outlier_sets(self.ood) for outliers in sets}
        if self.likelihood:
            metrics["bits_per_dimension"] = Metric(unit="bits, optimistic", better="lower")
            metrics["effective_sample_size"] = Metric(unit="chains")
        metrics |= {"nll": Metric(unit="nats"), "diversity": Metric(), "gradient_ratio": Metric()}
        return metrics | {"selected_step": Metric(unit="steps")}

    def check(self, module: Generation, dataset: Images) -> str:
        followed = self._followed * (len(MULTIPLES) * bool(self.long_samples) + len(self.step_choices))
        data, count = without_labels(dataset), max(self.samples, self.snapshot_samples, followed)
        check_size(f"a set of {count:,} samples", count * data.train[0].numel())
        if self.floor_draws > 1 and self.floor_draws * self.samples > len(data.train):
            raise InputError(f"floor_draws × samples is more than the {len(data.train):,} training images")
        if self.start == "gaussian" and not hasattr(module.sampler, "denoise"):
            raise InputError("start=gaussian needs sampler=annealed, with which a run stores that Gaussian")
        extractor = self._extractor()
        dimensions = extractor(data.train[:2], module.device).shape[1]
        warn_if_few(min(self.samples, len(self._held_out(data))), dimensions)
        # So that an edit of the user's outliers scores again.
        outliers = (
            digest(images.read(dataset, self.data_dir)) for images in outlier_sets(self.ood)[1].values()
        )
        return "+".join([extractor.weights_digest, *outliers])

    @torch.no_grad()
    def examples(self, module: Generation, data: Images, split: str) -> Examples:
        images = without_labels(data)
        return Examples(images.train.permute(0, 2, 3, 1), getattr(images, split).permute(0, 2, 3, 1))

    def score(self, module: Generation, dataset: Images, cache_dir: Path) -> Scores:
        data, energy, buffer = without_labels(dataset), module.energy, module.trained["buffer"]
        held_out, extractor = self._held_out(data), self._extractor()
        steps = self._best_steps(module, extractor, data, cache_dir) if self.step_choices else self.steps
        chains = self.chains(module, steps)
        fresh, buffer, train = chains.draw(energy, self.samples), buffer[: self.samples], data.train
        pictures = {"samples": Picture(tile(fresh[:64], 8)), "chains": chains.strips(energy)}
        scores = Scores({}, pictures=pictures)
        scores.notes.append(
            f"Fréchet distances are in the {self.extractor} extractor's features, to {len(held_out):,} "
            f"{self.split} images. Fresh: {chains.describe(len(fresh), self.step_choices)}. "
            f"Buffer: the last {len(buffer):,} training samples. "
            f"Floor: {min(len(fresh), len(train)):,} real training images"
            + f", as the mean over {self.floor_draws} disjoint sets" * (self.floor_draws > 1)
            + "."
        )
        scores.notes += [extractor.note] if extractor.note else []
        if not extractor.published_weights:
            scores.caveats.append(f"{self.extractor} weights that are not the published file")

        real = train[: self.floor_draws * len(fresh)]
        reference = _add_distances(
            scores, extractor, (fresh, buffer, real, held_out), cache_dir, module.device
        )
        if self.long_samples:
            self._add_lengths(scores, energy, chains, extractor, reference)
        if self.step_choices:
            scores.metrics["chain_steps"] = steps
        if self._reads_digits(data):
            _add_digits(scores, fresh)
        _add_variety(scores, fresh, held_out)
        _add_copying(scores, fresh[: self.copy_samples], held_out, train)
        inliers = _some(held_out, min(self.samples, MAX_OUTLIERS))
        ours, own = outlier_sets(self.ood)
        _add_outliers(scores, energy, inliers, ours, module.device)
        for name, images in own.items():
            _add_own_outliers(
                scores, energy, held_out, name, images.read(dataset, self.data_dir), module.device
            )
        if self.likelihood:
            sizes = (self.likelihood_chains, self.likelihood_levels, LEAPFROG_STEPS)
            generator = stream(chains.seed, "annealing")
            found = estimate_log_partition(
                energy, chains.centre.shape, PIXEL_RANGE, *sizes, generator, module.device
            )
            _add_likelihood(scores, energy, held_out, found, module.device)
        _add_discrimination(scores, energy, fresh, held_out, module.feature_layer, module.device)
        if "snapshots" in module.trained:
            scores.arrays["snapshots"] = self._score_snapshots(module, chains, extractor, reference)
        scores.metrics["selected_step"] = module.trained["selected_step"]
        return with_training_facts(scores, module.trained)

    def sample(self, module: Generation) -> Scores:
        """Pictures, arrays and notes for `ebmlab sample`."""
        chains, energy = self.chains(module), module.energy
        scores = grid_and_array("samples", chains.draw(energy, self.samples).permute(0, 2, 3, 1).numpy())
        scores.notes.append(f"{chains.describe(self.samples)}. The strips' columns are Langevin steps.")
        scores.pictures["chains"] = chains.strips(energy)
        return scores

    def _best_steps(self, module: Generation, extractor: Extractor, data: ImageSet, cache_dir: Path) -> int:
        reference = cached_moments(self._held_out(data, "validation"), extractor, cache_dir, module.device)
        chains = self.chains(module)
        drawn = chains.at_lengths(module.energy, self._followed, self.step_choices, "choice of length")
        return min(drawn, key=lambda steps: _distance(reference, drawn[steps], extractor, module.device))

    def _add_lengths(
        self, scores: Scores, energy: nn.Module, chains: Chains, extractor: Extractor, reference: Moments
    ) -> None:
        steps, count, key = chains.sampler.steps, self._followed, f"fid_{extractor.name}"
        lengths = [multiple * steps for multiple in MULTIPLES]
        drawn = chains.at_lengths(energy, count, [*lengths, *self.step_choices], "long chains")
        found = {n: _distance(reference, x, extractor, chains.device) for n, x in drawn.items()}
        scores.metrics |= {f"{key}_{multiple}x": found[multiple * steps] for multiple in MULTIPLES}
        scores.arrays["lengths"] = {"steps": np.array(list(found)), key: np.array(list(found.values()))}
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
        """Each one's share of training, and its Fréchet distance from the same noise."""
        snapshots, energy, distances = module.trained["snapshots"], copy.deepcopy(module.energy), []
        for weights in snapshots.values():
            energy.load_state_dict(weights)
            drawn = chains.draw(energy, self.snapshot_samples)
            distances.append(_distance(reference, drawn, extractor, module.device))
        return {
            "share": np.array(list(snapshots)) / module.steps,
            f"fid_{self.extractor}": np.array(distances),
        }

    @property
    def _followed(self) -> int:
        """How many chains are scored at several lengths."""
        return min(self.samples, self.long_samples or self.samples)

    def _held_out(self, data: ImageSet, split: str | None = None) -> Tensor:
        images = getattr(data, split or self.split)
        return _some(images, self.held_out) if self.held_out else images

    def _reads_digits(self, data: ImageSet) -> bool:
        return self.extractor == "digits" or getattr(data, "digits", False)

    def _extractor(self) -> Extractor:
        return load_extractor(self.extractor, self.weights and self.weights.expanduser(), self.weights_url)

    def _sampler(self, steps: int, backend: Any) -> Langevin | AnnealedLangevin:
        if self.blur is None:
            return Langevin(steps, self.step_size, self.noise, self.grad_clip, PIXEL_RANGE, backend)
        return AnnealedLangevin(
            steps, self.step_size, self.blur, self.annealing, self.first_blur, self.denoising, PIXEL_RANGE
        )

    def chains(self, module: Generation, steps: int | None = None) -> Chains:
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
    """What `ebmlab sample` writes of `(n, height, width, channels)` images."""
    shown = torch.from_numpy(images[:MAX_SHOWN]).permute(0, 3, 1, 2)
    grid = Picture(tile(shown, math.ceil(math.sqrt(len(shown)))))
    return Scores({}, pictures={name: grid}, arrays={name: {"images": images}})


def _distance(reference: Moments, images: Tensor, extractor: Extractor, device: torch.device) -> float:
    return reference.distance(Moments.of(extractor(images, device)))


def _some(rows: Tensor, count: int) -> Tensor:
    """The same ones in every run, but not the first: MNIST's first test images are its cleanest."""
    return rows[torch.randperm(len(rows), generator=stream(0, "held-out rows"))[:count]]


def _add_distances(
    scores: Scores, extractor: Extractor, sets: tuple[Tensor, ...], cache_dir: Path, device: torch.device
) -> Moments:
    """Returns the moments of the held-out images' features."""
    fresh, buffer, train, held_out = sets
    reference, real = (cached_features(images, extractor, cache_dir, device) for images in (held_out, train))
    ours, moments = extractor(fresh, device), Moments.of(reference)
    for suffix, features in (("", ours), ("_buffer", extractor(buffer, device))):
        scores.metrics[f"fid_{extractor.name}{suffix}"] = moments.distance(Moments.of(features))
    floors = [moments.distance(Moments.of(draw)) for draw in real.split(len(fresh))]
    scores.metrics[f"fid_{extractor.name}_floor"] = statistics.fmean(floors)
    if len(floors) > 1:
        scores.metrics[f"fid_{extractor.name}_floor_sd"] = statistics.stdev(floors)

    reference = _some(reference, min(len(fresh), MAX_PAIRED))
    scores.metrics |= _paired(extractor.name, ours[: len(reference)], reference)
    scores.details.setdefault("real_images", {}).update(
        _paired(extractor.name, real[: len(reference)], reference)
    )
    return moments


def _paired(name: str, features: Tensor, reference: Tensor) -> dict[str, float]:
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
    found = check_copying(fresh, _some(held_out, len(fresh)), train)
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
    energies, features = [], []
    for batch in held_out.split(BATCH_SIZE):
        with capture_features(energy, layer) as captured:
            energies.append(_of_images(energy, batch, device))
        features.append(captured[-1].flatten(1).cpu())
    scores.metrics["nll"] = discrimination_log_loss(torch.cat(energies), _of_images(energy, fresh, device))
    scores.metrics["diversity"] = float(theta(torch.cat(features)))


def _add_outliers(
    scores: Scores, energy: nn.Module, held_out: Tensor, names: list[str], device: torch.device
) -> None:
    usual = _of_images(energy, held_out, device)
    for name in names:
        outliers = OUTLIERS[name](held_out, stream(0, f"{name} outliers"))
        scores.metrics[f"auroc_{name}"] = auroc(usual, _of_images(energy, outliers, device))


def _add_own_outliers(
    scores: Scores, energy: nn.Module, held_out: Tensor, name: str, outliers: Tensor, device: torch.device
) -> None:
    usual, unusual = (_of_images(energy, images, device) for images in (held_out, outliers))
    scores.metrics[f"auroc_{name}"] = auroc(usual, unusual)
    scores.pictures[f"ood_{name}"] = Picture(tile(outliers[unusual.argsort(stable=True)[:64]], 8))
    scores.notes.append(
        f"auroc_{name} is for {len(outliers):,} images against {len(held_out):,} held-out ones. "
        f"ood_{name}.png has those of lowest energy, as the model got them."
    )


def _add_likelihood(
    scores: Scores, energy: nn.Module, held_out: Tensor, partition: PartitionEstimate, device: torch.device
) -> None:
    generator, chains = stream(0, "dequantisation"), len(partition.log_weights)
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


def _of_images(energy: nn.Module, images: Tensor, device: torch.device) -> Tensor:
    return _energies(energy, map(to_pixels, images.split(BATCH_SIZE)), device)


def _energies(energy: nn.Module, batches: Iterable[Tensor], device: torch.device) -> Tensor:
    energies = torch.cat([energy_values(energy, batch.to(device)).cpu() for batch in batches])
    if energies.isnan().any():
        raise DivergenceError("the trained energy is not a number on some images")
    return energies
