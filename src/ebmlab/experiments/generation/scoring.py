"""Scoring a trained energy by the samples of fresh chains."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ebmlab.data.images import PIXEL_RANGE, to_bytes, to_pixels
from ebmlab.diversity import capture_features, theta
from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.contract import Picture, Scores, Setup
from ebmlab.experiments.generation.tiles import tile
from ebmlab.metrics.extractors import Extractor, ExtractorName, load_extractor
from ebmlab.metrics.frechet import Moments, warn_if_few
from ebmlab.metrics.samples import cached_moments, discrimination_log_loss, relative_variety
from ebmlab.randomness import stream
from ebmlab.records.record import Metric
from ebmlab.sampling import Langevin
from ebmlab.sampling.buffer import uniform_noise

MOST_SAMPLES = 100_000
BATCH_SIZE = 512
STRIPS, FRAMES = 8, 8
COLLAPSED_VARIETY = 0.25


@dataclass(frozen=True)
class Scoring:
    """The `evaluation.*` settings. configs/experiment/mnist.yaml explains each."""

    provenance: ClassVar = ("weights", "weights_url")

    extractor: ExtractorName = "inception"
    weights: Path | None = None
    weights_url: str | None = None
    split: Literal["test", "validation"] = "test"
    samples: int = 10000
    steps: int = 256
    step_size: float = 10.0
    noise: float = 0.005
    grad_clip: float | None = 0.03

    def __post_init__(self) -> None:
        if not 2 <= self.samples <= MOST_SAMPLES:
            raise InputError(f"samples must be from 2 to {MOST_SAMPLES}, not {self.samples}")
        if self._sampler("auto").steps < 1:
            raise InputError("steps must be positive")

    def metrics(self) -> dict[str, Metric]:
        fid = f"fid_{self.extractor}"
        return {
            fid: Metric(better="lower"),
            f"{fid}_buffer": Metric(better="lower"),
            f"{fid}_floor": Metric(),
            "nll": Metric(unit="nats"),
            "diversity": Metric(),
            "sample_variety": Metric(),
        }

    def check(self, setup: Setup) -> str:
        """Try the extractor on the data, and return the digest of its weights."""
        extractor = self._extractor()
        dimensions = extractor(setup.data.train[:2], setup.device).shape[1]
        warn_if_few(min(self.samples, len(getattr(setup.data, self.split))), dimensions)
        return extractor.weights_digest

    def score(self, setup: Setup, energy: nn.Module, buffer: Tensor, feature_layer: str | None) -> Scores:
        sampler = self._sampler("torch" if setup.config["sampler"].get("backend") == "torch" else "auto")
        held_out, extractor = getattr(setup.data, self.split), self._extractor()
        fresh, buffer, real = self._fresh(setup, sampler, energy), buffer[: self.samples], setup.data.train
        real = real[: self.samples]

        reference, floor = (
            cached_moments(x, extractor, setup.cache_dir, setup.device) for x in (held_out, real)
        )
        real_energies, features = _measure(energy, held_out, feature_layer, setup.device)
        fid = f"fid_{self.extractor}"
        scores = Scores(
            {
                fid: reference.distance(Moments.of(extractor(fresh, setup.device))),
                f"{fid}_buffer": reference.distance(Moments.of(extractor(buffer, setup.device))),
                f"{fid}_floor": reference.distance(floor),
                "nll": discrimination_log_loss(
                    real_energies, _measure(energy, fresh, feature_layer, setup.device)[0]
                ),
                "diversity": float(theta(features)),
                "sample_variety": relative_variety(fresh, held_out),
            },
            pictures={"samples": Picture(tile(fresh[:64], 8)), "chains": _strips(setup, sampler, energy)},
        )
        scores.notes.append(
            f"Fréchet distances are in the {self.extractor} extractor's features, to {len(held_out):,} "
            f"{self.split} images. Fresh: {len(fresh):,} chains from uniform noise, {self.steps} steps of "
            f"size {self.step_size:g}. Buffer: the last {len(buffer):,} training samples. "
            f"Floor: {len(real):,} real training images."
        )
        if scores.metrics["sample_variety"] < COLLAPSED_VARIETY:
            scores.notes.append("Some runs' samples are nearly all alike: see the metric sample_variety.")
        if not extractor.published_weights:
            scores.caveats.append(f"{self.extractor} weights that are not the published file")
        return scores

    def _extractor(self) -> Extractor:
        return load_extractor(self.extractor, self.weights and self.weights.expanduser(), self.weights_url)

    def _sampler(self, backend: Literal["auto", "torch"]) -> Langevin:
        return Langevin(self.steps, self.step_size, self.noise, self.grad_clip, PIXEL_RANGE, backend)

    def _fresh(self, setup: Setup, sampler: Langevin, energy: nn.Module) -> Tensor:
        batches = []
        for first in range(0, self.samples, BATCH_SIZE):
            generator = stream(setup.seed, "fresh chains", first)
            starts = _noise(setup, min(BATCH_SIZE, self.samples - first), generator)
            samples = sampler(energy, starts, generator)
            if not samples.isfinite().all():
                raise DivergenceError("the trained energy gives samples that are not finite")
            batches.append(to_bytes(samples))
        return torch.cat(batches)


def _noise(setup: Setup, count: int, generator: torch.Generator) -> Tensor:
    return uniform_noise(count, setup.data.train.shape[1:], PIXEL_RANGE, generator).to(setup.device)


def _measure(energy: nn.Module, images: Tensor, layer: str | None, device: torch.device) -> list[Tensor]:
    """The energies and the features of uint8 images."""
    energies, features = [], []
    for batch in images.split(BATCH_SIZE):
        with capture_features(energy, layer) as captured:
            energies.append(energy(to_pixels(batch).to(device)).cpu())
        features.append(captured[-1].flatten(1).cpu())
    return [torch.cat(energies), torch.cat(features)]


def _strips(setup: Setup, sampler: Langevin, energy: nn.Module) -> Picture:
    """A few chains, one a row: after their first step, then at even intervals."""
    shown = sorted({1, *(max(1, sampler.steps * frame // FRAMES) for frame in range(1, FRAMES + 1))})
    generator = stream(setup.seed, "strips")
    x, frames = _noise(setup, STRIPS, generator), []
    for done, wanted in zip([0, *shown], shown, strict=False):
        x = replace(sampler, steps=wanted - done)(energy, x, generator)
        frames.append(to_bytes(x))
    return Picture(tile(torch.stack(frames, 1).flatten(0, 1), len(shown)), list(map(str, shown)))
