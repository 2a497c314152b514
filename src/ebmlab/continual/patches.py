"""Frozen image features from a dictionary of patches (after Coates, Lee and Ng, 2011)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.pixels import to_unit_range
from ebmlab.continual.trunks import ImageShape
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

MAX_FEATURES = 12_288
MAX_PATCH_SIZE = 16
FITTED_IMAGES = 1000
FITTED_PATCHES = 50_000
KMEANS_ROUNDS = 10
CONTRAST_FLOOR = 10 / 255**2
WHITENING_FLOOR = 0.1
WINDOW_DEVIATION = 0.45  # of a grid cell's side
CPU_RESPONSES = 2**20
ACCELERATOR_RESPONSES = 2**26


class PatchFeatures(nn.Module):
    """Images `(B, C, H, W)` in [0, 1] to `2 * filters * grid²` features that mirroring leaves unchanged.

    Every patch is normalised for brightness and contrast, whitened, and compared with each filter.
    What passes `threshold`, on either side of zero, is averaged in a grid of Gaussian windows. A
    feature is the square root of that, summed over the image and its mirror image.
    """

    weight: Tensor
    bias: Tensor
    windows: Tensor

    def __init__(
        self, image_shape: ImageShape, filters: int, patch_size: int, grid: int, threshold: float
    ) -> None:
        super().__init__()
        require_positive(filters=filters, patch_size=patch_size, grid=grid, threshold=threshold)
        channels, *sides = image_shape
        if not 2 <= patch_size <= min(*sides, MAX_PATCH_SIZE):
            raise InputError(f"patch_size must be from 2 to {min(*sides, MAX_PATCH_SIZE)}, not {patch_size}")
        self.size = 2 * filters * grid**2
        if self.size > MAX_FEATURES:
            raise InputError(f"2 × filters × grid² is {self.size} features; the limit is {MAX_FEATURES}")
        self.filters, self.patch_size = filters, patch_size
        self.grid, self.threshold = grid, threshold
        self.register_buffer("weight", torch.zeros(patch_size**2 * channels, filters))
        self.register_buffer("bias", torch.zeros(filters))
        rows, columns = (_windows(side - patch_size + 1, grid) for side in sides)
        self.register_buffer("windows", torch.kron(rows, columns), persistent=False)

    @torch.no_grad()
    def fit(self, images: Tensor, seed: int) -> None:
        """Learn the whitening and, by spherical k-means, the filters from uint8 `(n, H, W, C)` images."""
        generator = stream(seed, "patches")
        chosen = torch.randperm(len(images), generator=generator)[:FITTED_IMAGES]
        each, samples = max(FITTED_PATCHES // len(chosen), 1), []
        for image in images[chosen].split(1):
            own = self._patches(to_unit_range(image))[0]
            samples.append(own[torch.randint(len(own), (each,), generator=generator)])
        patches = torch.cat(samples)
        mean = patches.mean(0)
        variances, axes = torch.linalg.eigh(patches.T.double().cov())
        whitening = (axes * (variances + WHITENING_FLOOR).rsqrt() @ axes.T).float()
        whitened = (patches - mean) @ whitening
        filters = functional.normalize(
            whitened[torch.randperm(len(whitened), generator=generator)[: self.filters]]
        )
        for _ in range(KMEANS_ROUNDS):
            sums = filters.clone()  # keeps a filter that wins no patch
            for part in whitened.split(2048):
                responses = part @ filters.T
                nearest = responses.abs().argmax(1, keepdim=True)
                sums.index_add_(0, nearest[:, 0], part * responses.gather(1, nearest).sign())
            filters = functional.normalize(sums)
        weight = whitening @ filters.T
        self.weight.copy_(weight)
        self.bias.copy_(-mean @ weight)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        # Mirroring the filters and the grid, in place of the image, lets both halves share their patches.
        mirrored = self.weight.view(self.patch_size, self.patch_size, -1, self.filters).flip(1)
        weight = torch.cat([self.weight, mirrored.view_as(self.weight)], 1)
        high, low = self.threshold - self.bias.repeat(2), -self.threshold - self.bias.repeat(2)
        # A few images at a time and in reused memory, so that responses are pooled while still in cache.
        positions = self.windows.shape[1]
        room = CPU_RESPONSES if x.is_cpu else ACCELERATOR_RESPONSES
        count = min(max(room // (positions * 2 * self.filters), 1), len(x))
        workspace = x.new_empty(2, count, positions, 2 * self.filters)
        features = x.new_empty(len(x), 2, self.grid, self.grid, self.filters)
        for part, out in zip(x.split(count), features.split(count), strict=True):
            responses, above = workspace[:, : len(part)]
            torch.matmul(self._patches(part), weight, out=responses)
            torch.sub(responses, high, out=above).relu_()
            below = torch.sub(low, responses, out=responses).relu_()
            pooled = torch.stack([self.windows @ above, self.windows @ below], 1).sqrt_()
            plain, mirror = pooled.view(len(part), 2, self.grid, self.grid, 2, -1).unbind(4)
            torch.add(plain, mirror.flip(3), out=out)
        return features.flatten(1)

    def _patches(self, x: Tensor) -> Tensor:
        """`(B, positions, patch_size² × C)`, each patch with mean zero and about unit variance."""
        size = self.patch_size
        patches = x.permute(0, 2, 3, 1).contiguous().unfold(1, size, 1).unfold(2, size, 1)
        patches = patches.permute(0, 1, 2, 4, 5, 3).reshape(len(x), -1, len(self.weight))
        return functional.layer_norm(patches, patches.shape[-1:], eps=CONTRAST_FLOOR)


def _windows(positions: int, grid: int) -> Tensor:
    """`(grid, positions)` Gaussian weights; each row sums to one."""
    offsets = (torch.arange(positions) + 0.5) * grid / positions - (torch.arange(grid)[:, None] + 0.5)
    return (-((offsets / WINDOW_DEVIATION) ** 2) / 2).softmax(1)
