"""What the energy itself says of images. Each function adds its findings to `scores`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ebmlab.data.images import to_pixels
from ebmlab.diversity import capture_features, theta
from ebmlab.errors import DivergenceError
from ebmlab.experiments.contract import Scores
from ebmlab.experiments.generation.chains import BATCH_SIZE
from ebmlab.metrics.images import OUTLIERS, auroc, bits_per_dimension, dequantise, discrimination_log_loss
from ebmlab.randomness import stream
from ebmlab.sampling import PartitionEstimate

FEW_EFFECTIVE_CHAINS = 0.25  # as a share of the chains


def add_discrimination(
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


def add_outliers(scores: Scores, energy: nn.Module, held_out: Tensor, device: torch.device) -> None:
    usual = _of_images(energy, held_out, device)
    for name, make in OUTLIERS.items():
        outliers = make(held_out, stream(0, f"{name} outliers"))
        scores.metrics[f"auroc_{name}"] = auroc(usual, _of_images(energy, outliers, device))


def add_likelihood(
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
    energies = torch.cat([energy(batch.to(device)).cpu() for batch in batches])
    if energies.isnan().any():
        raise DivergenceError("the trained energy is not a number on some images")
    return energies
