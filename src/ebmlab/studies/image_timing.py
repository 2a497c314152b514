"""Estimate the time to score an image model. It can exceed training, so a rehearsal scores very little.

What the rehearsal leaves out is counted here from the settings, and each kind of work is timed on one batch.
"""

import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from ebmlab.data.images import PIXEL_RANGE, ImageSet, to_pixels
from ebmlab.energies import energy_values
from ebmlab.experiments.images import Generation, Images, without_labels
from ebmlab.metrics.distances import kernel_distance, precision_recall
from ebmlab.metrics.extractors import load_extractor
from ebmlab.metrics.images import check_copying
from ebmlab.randomness import stream
from ebmlab.sampling import AnnealedLangevin, estimate_log_partition
from ebmlab.scoring.chains import ANNEALED_CPU_BATCH, BATCH_SIZE
from ebmlab.scoring.images import LEAPFROG_STEPS, MAX_OUTLIERS, MAX_PAIRED, MULTIPLES, ImageScoring
from ebmlab.scoring.outliers import outlier_sets
from ebmlab.studies.stopwatch import now

FEW_IMAGES = 16
TIMED_SECONDS = 0.5  # for each kind of work
TIMED_PAIRED_ROWS = 1024
TIMED_LEVELS = 4
LEAST_EVALUATION = {
    "samples": FEW_IMAGES,
    "held_out": FEW_IMAGES,
    "steps": 1,
    "step_choices": [],
    "annealing": 0,
    "long_samples": None,
    "floor_draws": 1,
    "likelihood": False,
}


class ImageScoringTime:
    """Estimate what a scoring takes beyond one with `LEAST_EVALUATION`. Use it without gradients."""

    def __init__(self, scoring: ImageScoring, module: Generation, dataset: Images) -> None:
        self.scoring = scoring
        self.module = module
        self.images: ImageSet = without_labels(dataset)
        self.held_out = len(getattr(self.images, scoring.split)[: scoring.held_out])
        self.followed = min(scoring.samples, scoring.long_samples or scoring.samples)
        weights = scoring.weights and scoring.weights.expanduser()
        self.extractor = load_extractor(scoring.extractor, weights, scoring.weights_url)
        self.seconds_per_feature = self._seconds_per_image(lambda x: self.extractor(x, module.device))

    def for_each_run(self) -> float:
        """Return the seconds that every run spends."""
        return self._chains() + self._energies() + self._pairs() + self._copying() + self._likelihood()

    def for_the_first_run(self, cache_dir: Path) -> float:
        """Return the seconds for the features of real images, unless some are in the cache already."""
        if any(cache_dir.glob(f"*-{self.extractor.weights_digest[:16]}-*.npy")):
            return 0.0
        return self.seconds_per_feature * (self.held_out + self.scoring.floor_draws * self.scoring.samples)

    def _chains(self) -> float:
        """Time all the fresh chains, and the features of their images and of the buffer's."""
        scoring = self.scoring
        choices = scoring.step_choices
        length = statistics.median(choices) if choices else scoring.steps
        # Each draw has a number of chains, their length, and the number of images taken from each.
        draws = [(scoring.samples, length, 1), (self.module.snapshots * scoring.snapshot_samples, length, 1)]
        if choices:
            draws.append((self.followed, max(choices), len(choices)))
        if scoring.long_samples:
            longest = max([max(MULTIPLES) * length, *choices])
            draws.append((self.followed, longest, len(MULTIPLES) + len(choices)))
        per_step, per_image = self._chain_rates()
        per_image += self.seconds_per_feature
        buffer = min(scoring.samples, self.module.buffer_size) * self.seconds_per_feature
        return buffer + sum(count * (steps * per_step + taken * per_image) for count, steps, taken in draws)

    def _chain_rates(self) -> tuple[float, float]:
        """Return the seconds for one step of one chain, and for taking an image, which may denoise it."""
        chains = self.scoring.chains(self.module)
        is_small = isinstance(chains.sampler, AnnealedLangevin) and self.module.device.type == "cpu"
        count = min(self.scoring.samples, ANNEALED_CPU_BATCH if is_small else BATCH_SIZE)

        def seconds_for(steps: int) -> float:
            return self._seconds(lambda: chains.at_lengths(self.module.energy, count, [steps], "timing"))

        seconds_for(1)  # The first call with a shape is slower.
        short = seconds_for(1)
        more_steps = max(4, round(2 * TIMED_SECONDS / short))
        per_step = max(0.0, seconds_for(1 + more_steps) - short) / more_steps
        return per_step / count, max(0.0, short - per_step) / count

    def _energies(self) -> float:
        scoring, module = self.scoring, self.module
        our_outliers, own_outliers = outlier_sets(scoring.ood)
        count = scoring.samples + self.held_out * (1 + len(own_outliers) + scoring.likelihood)
        count += (1 + len(our_outliers)) * min(scoring.samples, self.held_out, MAX_OUTLIERS)
        rate = self._seconds_per_image(lambda x: energy_values(module.energy, to_pixels(x).to(module.device)))
        return count * rate

    def _pairs(self) -> float:
        """Time the scores that visit every pair of images, once for the samples and once for real ones."""
        rows = min(self.scoring.samples, self.held_out, MAX_PAIRED)
        timed = max(FEW_IMAGES, min(rows, TIMED_PAIRED_ROWS))
        width = self.extractor(self.images.train[:2], self.module.device).shape[1]
        first, second = torch.randn(2, timed, width, generator=stream(0, "timing"))
        seconds = self._seconds(lambda: (precision_recall(first, second), kernel_distance(first, second)))
        return 2 * seconds * (rows / timed) ** 2

    def _copying(self) -> float:
        train = self.images.train
        suspects = train[: min(self.scoring.copy_samples, self.scoring.samples)]
        part = train[: max(FEW_IMAGES, len(train) // 8)]
        return self._seconds(lambda: check_copying(suspects, suspects, part)) * len(train) / len(part)

    def _likelihood(self) -> float:
        scoring, module = self.scoring, self.module
        if not scoring.likelihood:
            return 0.0
        shape, generator = self.images.train.shape[1:], stream(0, "timing")
        sizes = (scoring.likelihood_chains, TIMED_LEVELS, LEAPFROG_STEPS)
        seconds = self._seconds(
            lambda: estimate_log_partition(
                module.energy, shape, PIXEL_RANGE, *sizes, generator, module.device
            )
        )
        return seconds * scoring.likelihood_levels / TIMED_LEVELS

    def _seconds_per_image(self, function: Callable[[torch.Tensor], object]) -> float:
        """Time a function of uint8 images, on as large a batch as is quick."""
        few = self.images.train[:FEW_IMAGES]
        rate = self._seconds(lambda: function(few)) / len(few)
        batch = self.images.train[: min(BATCH_SIZE, max(FEW_IMAGES, round(TIMED_SECONDS / rate)))]
        return min(self._seconds(lambda: function(batch)) for _ in range(2)) / len(batch)

    def _seconds(self, work: Callable[[], object]) -> float:
        started = now(self.module.device)
        work()
        return now(self.module.device) - started
