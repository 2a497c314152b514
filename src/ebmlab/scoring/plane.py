"""Score an energy on the plane by its exact likelihood and by the paper's Jensen-Shannon distance."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ebmlab.data.points import BOX, PointSet
from ebmlab.diversity import capture_features, theta
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.plane import PlaneDensity
from ebmlab.metrics.plane import PlaneGrid, energies_of, js_distance
from ebmlab.randomness import stream
from ebmlab.sampling import estimate_log_partition
from ebmlab.sampling.buffer import uniform_noise
from ebmlab.scoring import DENSITY_ARGUMENTS, LOWER, Examples, Scores, Scoring, with_training_facts
from ebmlab.store.records import Metric

MAX_CELLS_ACROSS = 2000
MAX_SAMPLES = 100_000
DIVERSITY_POINTS = 2000
COARSE_GRID_NATS = 0.01


@dataclass(frozen=True)
class PlaneScoring(Scoring[PlaneDensity, PointSet]):
    """Integrate the density on a grid, and score it. configs/module/plane.yaml explains each setting."""

    model_class: ClassVar = "ebmlab.inference.plane.PlaneModel"
    metric_arguments: ClassVar = DENSITY_ARGUMENTS

    split: Literal["test", "validation"] = "test"
    grid: int = 200
    samples: int = 5000
    bandwidth: float = 0.15
    kde_grid: int = 80
    chain_rounds: int = 0
    ais_levels: int = 0
    ais_chains: int = 1024

    def __post_init__(self) -> None:
        require_positive(bandwidth=self.bandwidth)
        if not all(4 <= cells <= MAX_CELLS_ACROSS for cells in (self.grid, self.kde_grid)):
            raise InputError(f"grid and kde_grid must be from 4 to {MAX_CELLS_ACROSS:,}")
        if not all(2 <= count <= MAX_SAMPLES for count in (self.samples, self.ais_chains)):
            raise InputError(f"samples and ais_chains must be from 2 to {MAX_SAMPLES:,}")
        if min(self.chain_rounds, self.ais_levels) < 0:
            raise InputError("chain_rounds and ais_levels must not be negative")
        if self.bandwidth < PlaneGrid(BOX, self.kde_grid).cell_width / 2:
            raise InputError(
                "bandwidth is less than half a cell of kde_grid, so points would fall between cells"
            )

    def metrics(self, module: PlaneDensity, data: PointSet) -> dict[str, Metric]:
        nats = Metric(unit="nats")
        metrics = {"log_likelihood": Metric(unit="nats", better="higher"), "js_distance": LOWER}
        metrics |= {"js_distance_floor": Metric(), "diversity": Metric()}
        if data.true_log_density:
            metrics |= {"log_likelihood_true": nats, "likelihood_gap": Metric(unit="nats", better="lower")}
        if self.chain_rounds:
            metrics["js_distance_chains"] = LOWER
        if self.ais_levels:
            metrics |= {"log_likelihood_ais": nats, "ais_error": nats, "ais_ess": Metric(unit="chains")}
        return metrics | {"gradient_ratio": Metric()}

    def examples(self, module: PlaneDensity, data: PointSet, split: str) -> Examples:
        return Examples(data.train, getattr(data, split))

    def score(self, module: PlaneDensity, data: PointSet, cache_dir: Path) -> Scores:
        energy = module.energy
        held_out = getattr(data, self.split)
        grid = PlaneGrid(BOX, self.grid)
        surface = grid.energies(energy, module.device)
        log_partition = grid.log_partition(surface)
        unnormalised = -float(energies_of(energy, held_out, module.device).mean()) - data.log_area_ratio
        likelihood = unnormalised - log_partition

        # The distance depends on the number of points, so the model and the floor must use the same number.
        count = min(self.samples, len(held_out), len(data.train))
        truth = self._density(held_out[:count])
        learnt = self._density(grid.sample(surface, count, stream(module.seed, "grid samples")))
        with torch.no_grad(), capture_features(energy, module.feature_layer) as captured:
            energy(held_out[:DIVERSITY_POINTS].to(module.device))
        metrics = {
            "log_likelihood": likelihood,
            "js_distance": js_distance(truth, learnt),
            "js_distance_floor": js_distance(truth, self._density(data.train[:count])),
            "diversity": float(theta(captured[-1].flatten(1).cpu())),
        }
        if data.true_log_density:
            best = float(data.true_log_density(held_out.numpy()).mean())
            metrics |= {"log_likelihood_true": best, "likelihood_gap": best - likelihood}
        if self.chain_rounds:
            metrics["js_distance_chains"] = js_distance(truth, self._density(self._chains(module, count)))
        if self.ais_levels:
            generator = stream(module.seed, "annealing")
            ais = estimate_log_partition(
                energy, (2,), BOX, self.ais_chains, self.ais_levels, generator=generator, device=module.device
            )
            metrics["log_likelihood_ais"] = unnormalised - ais.log_partition
            metrics |= {"ais_error": log_partition - ais.log_partition, "ais_ess": ais.effective_sample_size}

        per_area = np.exp(-data.log_area_ratio)
        fields = {"truth": truth * per_area, "density": learnt * per_area}
        fields["energy"] = surface + log_partition + data.log_area_ratio
        arrays = {
            name: {"values": values.float().numpy(), "extent": np.array(data.extent)}
            for name, values in fields.items()
        }
        notes = self._notes(data.extent, len(held_out), count)
        if data.true_log_density:
            notes.append(f"The true density's log-likelihood on those points is {best:.3f}.")
        if _is_too_sharp(grid, surface):
            notes.append("Some energies are too sharp for the grid to integrate: raise evaluation.grid.")
        caveats = ["validation points"] if self.split == "validation" else []
        return with_training_facts(Scores(metrics, notes, caveats, arrays=arrays), module.trained)

    def _density(self, points: Tensor) -> Tensor:
        return PlaneGrid(BOX, self.kde_grid).kernel_density(points, self.bandwidth)

    def _chains(self, module: PlaneDensity, count: int) -> Tensor:
        """Return the ends of fresh chains, after `chain_rounds` calls of the run's own sampler."""
        generator = stream(module.seed, "fresh chains")
        x = uniform_noise(count, (2,), BOX, generator).to(module.device)
        for _ in range(self.chain_rounds):
            x = module.sampler(module.energy, x, generator)
        return x.cpu()

    def _notes(self, extent: tuple[float, ...], held_out: int, count: int) -> list[str]:
        box = "[{:.4g}, {:.4g}] × [{:.4g}, {:.4g}]".format(*extent)
        return [
            f"Log-likelihood: the mean over {held_out:,} {self.split} points, in nats, with exp(-E) "
            f"normalised on the box {box} by a {self.grid} × {self.grid} grid.",
            f"Jensen-Shannon distance: with natural logarithms, between Gaussian kernel density estimates "
            f"(bandwidth {self.bandwidth:g} in a box 8 wide, on a {self.kde_grid} × {self.kde_grid} grid) of "
            f"{count:,} {self.split} points and as many exact draws from the model. Its floor has true "
            "points in place of the model's.",
        ]


def _is_too_sharp(grid: PlaneGrid, surface: Tensor) -> bool:
    """Return whether the integral changes when only a quarter of the grid's cells are used."""
    coarse = surface[::2, ::2]
    coarse_integral = grid.log_partition(coarse) + np.log(surface.numel() / coarse.numel())
    return bool(abs(coarse_integral - grid.log_partition(surface)) > COARSE_GRID_NATS)
