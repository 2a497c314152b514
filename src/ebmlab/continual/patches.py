"""Learn label energies on the frozen features of a dictionary of patches, after Coates, Lee and Ng (2011)."""

from collections.abc import Callable
from math import isqrt
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.continual.backbones import Backbone
from ebmlab.continual.discriminant import StreamingDiscriminant
from ebmlab.continual.energies import GatedHead
from ebmlab.continual.inputs import AccuracyMatrix, TaskInputs, accuracy_row
from ebmlab.continual.random_features import RandomFeatures
from ebmlab.continual.tasks import TaskSplit
from ebmlab.continual.trunks import FrozenTrunkEnergy, ImageShape, fit_scale, scaling_sample, to_unit_range
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

# These defaults were tuned on held-out training images from all classes of CIFAR-10 and CIFAR-100.
FILTERS = 448
PATCH_SIZE = 5
GRID = 3
THRESHOLD = 0.7

MAX_FEATURES = 12_288
MAX_PATCH_SIZE = 16

# The dictionary is fitted to about this many patches, from at most this many images.
FITTED_PATCHES = 50_000
FITTED_IMAGES = 1000
KMEANS_ROUNDS = 10
KMEANS_BATCH = 2048
# These are added to variances before dividing, so that noise in flat patches or directions is not amplified.
CONTRAST_FLOOR = 10 / 255**2
WHITENING_FLOOR = 0.1
# This is the standard deviation of a pooling window, as a share of a grid cell's side.
WINDOW_DEVIATION = 0.45

# At most this many filter responses are computed at a time, unless one image has more.
CPU_RESPONSES = 2**20
ACCELERATOR_RESPONSES = 2**26
# The closed-form energy takes in this many images at each step.
UPDATE_BATCH = 1000


class PatchFeatures(nn.Module):
    """Maps images `(B, C, H, W)` in [0, 1] to `2 * filters * grid²` features. Call `fit` first.

    1. Every patch is normalised for brightness and contrast, whitened, and multiplied with each filter.
    2. A response r gives two activations: ReLU(r - threshold) and ReLU(-r - threshold).
    3. Each is averaged over a `grid` × `grid` array of Gaussian windows, and its square root is taken.
    4. The results for the image and for its mirror image are added, so a horizontal flip changes nothing.
    """

    weight: Tensor  # The whitening and the filters as one linear map, together with `bias`.
    bias: Tensor
    windows: Tensor  # The pooling weights, of shape `(grid², patch positions)`.

    def __init__(
        self, image_shape: ImageShape, filters: int, patch_size: int, grid: int, threshold: float
    ) -> None:
        super().__init__()
        require_positive(filters=filters, patch_size=patch_size, grid=grid, threshold=threshold)
        channels, height, width = image_shape
        largest_patch = min(height, width, MAX_PATCH_SIZE)
        if not 2 <= patch_size <= largest_patch:
            raise InputError(f"patch_size must be from 2 to {largest_patch}, not {patch_size}")
        self.size = 2 * filters * grid**2
        if self.size > MAX_FEATURES:
            raise InputError(
                f"these settings give 2 × filters × grid² = {self.size} features; the limit is "
                f"{MAX_FEATURES}. Use fewer filters or a smaller grid."
            )
        self.filters = filters
        self.patch_size = patch_size
        self.grid = grid
        self.threshold = threshold
        self.register_buffer("weight", torch.zeros(patch_size**2 * channels, filters))
        self.register_buffer("bias", torch.zeros(filters))
        row_windows = _gaussian_windows(height - patch_size + 1, grid)
        column_windows = _gaussian_windows(width - patch_size + 1, grid)
        self.register_buffer("windows", torch.kron(row_windows, column_windows), persistent=False)

    @torch.no_grad()
    def fit(self, images: Tensor, seed: int) -> None:
        """Learn a ZCA whitening and the filters from patches of uint8 `(N, H, W, C)` images."""
        generator = stream(seed, "patches")
        patches = self._sample_patches(images, generator)
        mean = patches.mean(0)
        variances, axes = torch.linalg.eigh(patches.T.double().cov())
        whitening = (axes * (variances + WHITENING_FLOOR).rsqrt() @ axes.T).float()
        filters = _spherical_kmeans((patches - mean) @ whitening, self.filters, generator)
        weight = whitening @ filters.T
        self.weight.copy_(weight)
        self.bias.copy_(-mean @ weight)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        # Mirroring the filters and the grid instead of the image lets both versions share their patches.
        mirrored_weight = self.weight.view(self.patch_size, self.patch_size, -1, self.filters).flip(1)
        weight = torch.cat([self.weight, mirrored_weight.view_as(self.weight)], 1)
        # The bias is folded into the thresholds, which saves a pass over the responses.
        upper = self.threshold - self.bias.repeat(2)
        lower = -self.threshold - self.bias.repeat(2)

        # A few images at a time go through one workspace, so that their responses stay in the CPU's cache.
        positions = self.windows.shape[1]
        max_responses = CPU_RESPONSES if x.is_cpu else ACCELERATOR_RESPONSES
        chunk_size = min(max(max_responses // (positions * 2 * self.filters), 1), len(x))
        workspace = x.new_empty(2, chunk_size, positions, 2 * self.filters)
        features = x.new_empty(len(x), 2, self.grid, self.grid, self.filters)
        for chunk, chunk_features in zip(x.split(chunk_size), features.split(chunk_size), strict=True):
            responses, above = workspace[:, : len(chunk)]
            torch.matmul(self._patches(chunk), weight, out=responses)
            torch.sub(responses, upper, out=above).relu_()
            below = torch.sub(lower, responses, out=responses).relu_()
            pooled = torch.stack([self.windows @ above, self.windows @ below], 1).sqrt_()
            # The axes are [image, above or below, grid row, grid column, plain or mirrored, filter].
            plain, mirrored = pooled.view(len(chunk), 2, self.grid, self.grid, 2, -1).unbind(4)
            torch.add(plain, mirrored.flip(3), out=chunk_features)
        return features.flatten(1)

    def _sample_patches(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Draw equally many normalised patches from each of a random subset of uint8 images."""
        chosen = torch.randperm(len(images), generator=generator)[:FITTED_IMAGES]
        per_image = max(FITTED_PATCHES // len(chosen), 1)
        samples = []
        for image in images[chosen].split(1):
            patches = self._patches(to_unit_range(image))[0]
            samples.append(patches[torch.randint(len(patches), (per_image,), generator=generator)])
        return torch.cat(samples)

    def _patches(self, x: Tensor) -> Tensor:
        """Cut out every patch, as `(B, positions, patch_size² × C)`, with zero mean and variance up to 1."""
        size = self.patch_size
        patches = x.permute(0, 2, 3, 1).contiguous().unfold(1, size, 1).unfold(2, size, 1)
        patches = patches.permute(0, 1, 2, 4, 5, 3).reshape(len(x), -1, len(self.weight))
        return functional.layer_norm(patches, patches.shape[-1:], eps=CONTRAST_FLOOR)


def _spherical_kmeans(points: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Find `(clusters, D)` unit directions for `(N, D)` points. A point and its negation share a cluster."""
    initial = torch.randperm(len(points), generator=generator)[:clusters]
    directions = functional.normalize(points[initial])
    for _ in range(KMEANS_ROUNDS):
        sums = directions.clone()  # Starting from the old direction keeps an empty cluster where it is.
        for batch in points.split(KMEANS_BATCH):
            responses = batch @ directions.T
            nearest = responses.abs().argmax(1, keepdim=True)
            sums.index_add_(0, nearest[:, 0], batch * responses.gather(1, nearest).sign())
        directions = functional.normalize(sums)
    return directions


def _gaussian_windows(positions: int, grid: int) -> Tensor:
    """Return `(grid, positions)` weights along one axis. Each row is centred on a cell, and sums to 1."""
    offsets = (torch.arange(positions) + 0.5) * grid / positions - (torch.arange(grid)[:, None] + 0.5)
    return (-((offsets / WINDOW_DEVIATION) ** 2) / 2).softmax(1)


class QuadraticEnergy(FrozenTrunkEnergy):
    """Scores image-label pairs by linear discriminant analysis on frozen features, fitted in closed form.

    Up to a term that is the same for all labels, the energy is

        E(x, y) = (f(x) - μ_y)ᵀ Σ⁻¹ (f(x) - μ_y) / 2,

    where μ_y is the class mean and Σ the within-class covariance. These statistics are updated exactly, so
    nothing is forgotten and no image is stored. A class that has not been seen has infinite energy.

    The features f(x) are the pooled responses of patch filters, which k-means learns from the first task
    without labels. They need no pretraining. Train this energy with `learn`, not with a `ContinualLearner`.

    Args:
        image_shape: The shape `(C, H, W)` of an image.
        classes: The number of classes in all tasks together.
        filters: The number of patch filters. There are 2 × filters × grid² features, at most 12,288.
        patch_size: The side of a patch, from 2 to 16 pixels.
        grid: The number of pooling windows along each side of the image.
        threshold: The magnitude that a filter's response must exceed to count.
        ridge: Regularises Σ by adding this multiple of its mean variance to its diagonal. With "auto",
            it is chosen after each task, by generalised cross-validation on the training images so far.
        backbone: A pretrained model whose features replace the patch features. `image_shape`, `filters`,
            `patch_size`, `grid` and `threshold` are then unused.
        random_features: The width of a frozen, random ReLU layer that the backbone's features pass
            through, which is at most 12,288. With 0 there is no such layer.

    Example:
        >>> import numpy as np
        >>> from ebmlab.data import LabelledImages
        >>> pictures = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
        >>> y = np.arange(4)
        >>> data = LabelledImages.from_arrays("four pictures", pictures, y, pictures, y)
        >>> energy = QuadraticEnergy(data.image_shape, data.classes, filters=4)
        >>> energy.learn(TaskSplit(data, tasks=2), seed=0).rows
        [[100.0], [100.0, 100.0]]
    """

    kind: ClassVar[str] = "closed-form label energy"
    trunk: PatchFeatures | Backbone

    def __init__(
        self,
        image_shape: ImageShape,
        classes: int,
        filters: int = FILTERS,
        patch_size: int = PATCH_SIZE,
        grid: int = GRID,
        threshold: float = THRESHOLD,
        ridge: float | Literal["auto"] = "auto",
        backbone: Backbone | None = None,
        random_features: int = 0,
    ) -> None:
        if not 0 <= random_features <= MAX_FEATURES:
            raise InputError(f"random_features must be from 0 to {MAX_FEATURES}, not {random_features}")
        if random_features and backbone is None:
            raise InputError("there is no backbone, so random_features would be ignored")
        super().__init__(backbone or PatchFeatures(image_shape, filters, patch_size, grid, threshold))
        self.widen = RandomFeatures(self.trunk.size, random_features) if random_features else nn.Identity()
        self.discriminant = StreamingDiscriminant(random_features or self.trunk.size, classes, ridge)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the energies from features that the trunk has already computed.

        Args:
            features: The trunk's output, of shape `(B, D)`.
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`.
        """
        return self.discriminant(self.widen(features), labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        """Fit the patch filters to the first task's uint8 images, or draw a backbone's random features."""
        if isinstance(self.trunk, PatchFeatures):
            self.trunk.fit(first_task, seed)
        if isinstance(self.widen, RandomFeatures):
            self.widen.draw(seed)

    def learn(
        self, split: TaskSplit, seed: int, progress: Callable[[int], object] | None = None
    ) -> AccuracyMatrix:
        """Fit the energy in one pass over the training images, task by task, and test it after each task.

        Args:
            split: The data, divided into tasks.
            seed: Seeds the fitting of the patch filters, or the random features.
            progress: A function that is called after each batch, with the number of images seen so far.

        Returns:
            The accuracy on each task after each task.
        """
        single_pass = SinglePass(self, split, seed)
        rows = []
        for step in range(single_pass.steps):
            row = single_pass.take(step)
            if row is not None:
                rows.append(row)
            if progress is not None:
                progress(int(self.discriminant.counts.sum()))
        return AccuracyMatrix(rows)


def unpack_scatter(triangle: Tensor) -> Tensor:
    """Rebuild a `QuadraticEnergy`'s scatter matrix from its discriminant's `packed_scatter()`."""
    # A triangle of n rows has n (n + 1) / 2 entries, and twice that lies between n² and (n + 1)².
    size = isqrt(2 * len(triangle))
    lower = torch.ones(size, size, dtype=torch.bool).tril_()
    return triangle.new_zeros(size, size).masked_scatter_(lower, triangle)


class SinglePass:
    """Fits a `QuadraticEnergy` one batch at a time. Call `take` for each step below `steps`, in order.

    The energy's `state_dict()` and the step number are enough to resume.
    """

    def __init__(self, energy: QuadraticEnergy, split: TaskSplit, seed: int) -> None:
        if energy.discriminant.counts[split.learnt :].any():
            raise InputError("this energy has already learned from a stream; build a new one")
        self.energy = energy
        self.split = split
        self.seed = seed
        self.inputs = TaskInputs(split, energy)
        self.inputs.check_memory(tasks_held=0)
        # Each step has a task and positions within it. An empty task gets one step too, so it is tested.
        self.batches = [
            (task, slice(start, start + UPDATE_BATCH))
            for task, rows in enumerate(split.train_rows)
            for start in range(0, max(len(rows), 1), UPDATE_BATCH)
        ]
        self.steps = len(self.batches)
        self._prefetcher = Ahead()

    def take(self, step: int) -> list[float] | None:
        """Learn from one batch. If that ends a task, return the task's row of the accuracy matrix."""
        task, positions = self.batches[step]
        if step == 0 and self.split.learnt == 0:
            self.energy.prepare(self.split.data.x_train[self.split.train_rows[0]], self.seed)
        plan = self._prefetcher.take(step, self.steps, self.inputs.device, self._plan_steps)
        features = self.energy.widen(self.inputs.encode(self.inputs.images(task, positions)))
        self.energy.discriminant.update_grouped(features, plan["classes"], plan["index"], plan["counts"])

        task_continues = step + 1 < self.steps and self.batches[step + 1][0] == task
        if task_continues:
            return None
        self.inputs.forget_before(task + 1)
        self.energy.discriminant.solve()
        return accuracy_row(self.inputs, task)

    def _plan_steps(self, steps: range) -> list[Plan]:
        """Group each step's labels by class, on the CPU."""
        plans: list[Plan] = []
        for step in steps:
            task, positions = self.batches[step]
            labels = self.split.data.y_train[self.split.train_rows[task][positions]]
            classes, index, counts = labels.unique(return_inverse=True, return_counts=True)
            plans.append({"classes": classes, "index": index, "counts": counts})
        return plans


class GatedPatchEnergy(FrozenTrunkEnergy):
    """Scores image-label pairs with the head of `GatedConvEnergy` on the features of `QuadraticEnergy`.

    Only the head trains, with a `ContinualLearner`. With equal settings and seed, the features are those of
    `QuadraticEnergy`. They are centred and scaled with statistics from the first task.

    Args:
        image_shape: The shape `(C, H, W)` of an image.
        classes: The number of classes in all tasks together.
        filters: The number of patch filters. There are 2 × filters × grid² features, at most 12,288.
        patch_size: The side of a patch, from 2 to 16 pixels.
        grid: The number of pooling windows along each side of the image.
        threshold: The magnitude that a filter's response must exceed to count.
        width: The number of gated units.
    """

    trunk: PatchFeatures
    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        image_shape: ImageShape,
        classes: int,
        filters: int = FILTERS,
        patch_size: int = PATCH_SIZE,
        grid: int = GRID,
        threshold: float = THRESHOLD,
        width: int = 256,
    ) -> None:
        super().__init__(PatchFeatures(image_shape, filters, patch_size, grid, threshold))
        self.gated = GatedHead(self.trunk.size, classes, width)
        self.register_buffer("centre", torch.zeros(self.trunk.size))
        self.register_buffer("scale", torch.tensor(1.0))

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the energies from features that the trunk has already computed.

        Args:
            features: The trunk's output, of shape `(B, D)`.
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`.
        """
        return self.gated((features - self.centre) / self.scale, labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        """Fit the patch filters, and then the features' centre and scale, to the first task's images."""
        self.trunk.fit(first_task, seed)
        sample = scaling_sample(first_task, seed).to(self.centre.device)
        fit_scale(self.trunk(to_unit_range(sample)), self.centre, self.scale)
