"""The settings for scoring a trained energy on images, and the order of that work."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ebmlab.data.images import PIXEL_RANGE, check_size
from ebmlab.errors import InputError
from ebmlab.experiments.contract import Picture, Scores, Setup
from ebmlab.experiments.generation import energy_scores, sample_scores
from ebmlab.experiments.generation.chains import Chains
from ebmlab.experiments.generation.tiles import tile
from ebmlab.metrics.distances import Moments, warn_if_few
from ebmlab.metrics.extractors import Extractor, load_extractor
from ebmlab.metrics.images import OUTLIERS, cached_moments
from ebmlab.randomness import stream
from ebmlab.records import Metric
from ebmlab.sampling import Langevin, estimate_log_partition

REVISION = 2  # raise it when the scores change, and finished runs are scored again
MOST_SAMPLES, MOST_SHOWN, MOST_OUTLIERS, MOST_CHAINS = 100_000, 4096, 2000, 1024
LEAPFROG_STEPS = 10
LOWER, HIGHER = Metric(better="lower"), Metric(better="higher")


@dataclass(frozen=True)
class Scoring:
    """The `evaluation.*` settings. configs/experiment/mnist.yaml explains each."""

    provenance: ClassVar = ("weights", "weights_url")

    extractor: str = "inception"
    weights: Path | None = None
    weights_url: str | None = None
    split: Literal["test", "validation"] = "test"
    samples: int = 10000
    steps: int = 256
    step_size: float = 10.0
    noise: float = 0.005
    grad_clip: float | None = 0.03
    seed: int | None = None
    held_out: int | None = None
    copy_samples: int = 400
    snapshot_samples: int = 2000
    likelihood: bool = False
    likelihood_chains: int = 32
    likelihood_levels: int = 500

    def __post_init__(self) -> None:
        counts = ("samples", "held_out", "copy_samples", "snapshot_samples", "likelihood_levels")
        for name, most in (dict.fromkeys(counts, MOST_SAMPLES) | {"likelihood_chains": MOST_CHAINS}).items():
            if (count := getattr(self, name)) is not None and not 2 <= count <= most:
                raise InputError(f"{name} must be from 2 to {most}, not {count}")
        if self._sampler("auto").steps < 1:
            raise InputError("steps must be positive")

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        name = self.extractor
        metrics = {f"fid_{name}": LOWER, f"fid_{name}_buffer": LOWER, f"fid_{name}_floor": Metric()}
        metrics |= {f"kid_{name}": LOWER, f"precision_{name}": HIGHER, f"recall_{name}": HIGHER}
        if self._reads_digits(setup):
            metrics |= {"digits_present": HIGHER, "rarest_digit_share": HIGHER}
        metrics |= {"sample_variety": Metric(), "copied_share": LOWER, "nearest_distance_ratio": Metric()}
        metrics |= {f"auroc_{outliers}": HIGHER for outliers in OUTLIERS}
        if self.likelihood:
            metrics["bits_per_dimension"] = Metric(unit="bits, optimistic", better="lower")
            metrics["effective_sample_size"] = Metric(unit="chains")
        return metrics | {"nll": Metric(unit="nats"), "diversity": Metric()}

    def check(self, setup: Setup) -> str:
        """Try the extractor on the data, and return a digest of what the scores depend on."""
        count = max(self.samples, self.snapshot_samples)
        check_size(f"a set of {count:,} samples", count * setup.data.train[0].numel())
        extractor = self._extractor()
        dimensions = extractor(setup.data.train[:2], setup.device).shape[1]
        warn_if_few(min(self.samples, len(self._held_out(setup))), dimensions)
        return f"{REVISION}:{extractor.weights_digest}"

    def score(self, setup: Setup, energy: nn.Module, buffer: Tensor, feature_layer: str | None) -> Scores:
        held_out, extractor, chains = self._held_out(setup), self._extractor(), self._chains(setup)
        fresh, buffer, train = chains.draw(energy, self.samples), buffer[: self.samples], setup.data.train
        pictures = {"samples": Picture(tile(fresh[:64], 8)), "chains": chains.strips(energy)}
        scores = Scores({}, pictures=pictures)
        scores.notes.append(
            f"Fréchet distances are in the {self.extractor} extractor's features, to {len(held_out):,} "
            f"{self.split} images. Fresh: {chains.describe(len(fresh))}. Buffer: the last {len(buffer):,} "
            f"training samples. Floor: {min(len(fresh), len(train)):,} real training images."
        )
        if not extractor.published_weights:
            scores.caveats.append(f"{self.extractor} weights that are not the published file")

        sample_scores.add_distances(scores, setup, extractor, fresh, buffer, held_out)
        if self._reads_digits(setup):
            sample_scores.add_digits(scores, fresh)
        sample_scores.add_variety(scores, fresh, held_out)
        sample_scores.add_copying(scores, fresh[: self.copy_samples], held_out, train)
        inliers = sample_scores.some(held_out, min(self.samples, MOST_OUTLIERS))
        energy_scores.add_outliers(scores, energy, inliers, setup.device)
        if self.likelihood:
            sizes = (self.likelihood_chains, self.likelihood_levels, LEAPFROG_STEPS)
            generator = stream(chains.seed, "annealing")
            found = estimate_log_partition(energy, chains.shape, PIXEL_RANGE, *sizes, generator, setup.device)
            energy_scores.add_likelihood(scores, energy, held_out, found, setup.device)
        energy_scores.add_discrimination(scores, energy, fresh, held_out, feature_layer, setup.device)
        return scores

    def score_snapshots(self, setup: Setup, energies: Iterable[nn.Module]) -> dict[str, NDArray]:
        """Each energy's Fréchet distance, from the same noise, under that metric's name."""
        extractor, chains = self._extractor(), self._chains(setup)
        reference = cached_moments(self._held_out(setup), extractor, setup.cache_dir, setup.device)
        features = (
            extractor(chains.draw(energy, self.snapshot_samples), setup.device) for energy in energies
        )
        return {f"fid_{self.extractor}": np.array([reference.distance(Moments.of(f)) for f in features])}

    def sample(self, setup: Setup, energy: nn.Module) -> Scores:
        if self.samples > MOST_SHOWN:
            raise InputError(f"a grid shows at most {MOST_SHOWN:,} samples, not {self.samples:,}")
        chains = self._chains(setup)
        fresh = chains.draw(energy, self.samples)
        grid = Picture(tile(fresh, math.ceil(math.sqrt(len(fresh)))))
        return Scores(
            {},
            notes=[f"{chains.describe(len(fresh))}. The strips' columns are Langevin steps."],
            pictures={"samples": grid, "chains": chains.strips(energy)},
            arrays={"samples": {"images": fresh.permute(0, 2, 3, 1).numpy()}},
        )

    def _held_out(self, setup: Setup) -> Tensor:
        images = getattr(setup.data, self.split)
        return sample_scores.some(images, self.held_out) if self.held_out else images

    def _reads_digits(self, setup: Setup) -> bool:
        return self.extractor == "digits" or getattr(setup.data, "digits", False)

    def _extractor(self) -> Extractor:
        return load_extractor(self.extractor, self.weights and self.weights.expanduser(), self.weights_url)

    def _sampler(self, backend: Any) -> Langevin:
        return Langevin(self.steps, self.step_size, self.noise, self.grad_clip, PIXEL_RANGE, backend)

    def _chains(self, setup: Setup) -> Chains:
        backend = setup.config["sampler"].get("backend")
        sampler = self._sampler(backend if backend in ("torch", "compiled") else "auto")
        seed = setup.seed if self.seed is None else self.seed
        return Chains(sampler, tuple(setup.data.train.shape[1:]), seed, setup.device)
