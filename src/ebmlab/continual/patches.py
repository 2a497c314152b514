"""Label energies on frozen features from a dictionary of patches (after Coates, Lee and Ng, 2011)."""

from collections.abc import Callable
from math import isqrt
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.continual.backbones import Backbone
from ebmlab.continual.energies import GatedHead
from ebmlab.continual.inputs import AccuracyMatrix, TaskInputs, accuracy_row
from ebmlab.continual.tasks import TaskSplit
from ebmlab.continual.trunks import FrozenTrunkEnergy, ImageShape, fit_scale, scaling_sample, to_unit_range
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


BLOCK = 512


class StreamingDiscriminant(nn.Module):
    """The Mahalanobis energy (f - μ_y)ᵀ Σ⁻¹ (f - μ_y) / 2, less a term that all labels share.

    Σ is the within-class covariance plus `ridge` times its mean variance on the diagonal. Updates
    are exact, so up to rounding the order and the batching of the stream do not matter.
    """

    counts: Tensor
    means: Tensor
    scatter: Tensor
    centre: Tensor
    directions: Tensor
    offsets: Tensor

    def __init__(self, size: int, classes: int, ridge: float) -> None:
        super().__init__()
        require_positive(ridge=ridge)
        self.ridge = ridge
        self.register_buffer("counts", torch.zeros(classes, dtype=torch.int64))
        self.register_buffer("means", torch.zeros(classes, size))
        self.register_buffer("scatter", torch.zeros(size, size))
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("directions", torch.zeros(classes, size))
        self.register_buffer("offsets", torch.full((classes,), torch.inf))

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Merge a batch into the statistics (Chan's formula, which subtracts no large sums)."""
        self.merge(features, *labels.unique(return_inverse=True, return_counts=True))

    def merge(self, features: Tensor, present: Tensor, index: Tensor, added: Tensor) -> None:
        """`update`, given the distinct labels, each example's place among them, and their counts."""
        means = features.new_zeros(len(present), features.shape[1]).index_add_(0, index, features)
        means /= added[:, None]
        before, shift = self.counts[present], means - self.means[present]
        share = (added.to(features.dtype) / (before + added))[:, None]
        rows = torch.cat([features - means[index], shift * (before[:, None] * share).sqrt()])
        # The scatter is symmetric, so only the blocks on and below its diagonal are kept.
        for start in range(0, rows.shape[1], BLOCK):
            stop = start + BLOCK
            self.scatter[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
        self.means[present] += share * shift
        self.counts[present] += added

    def packed_scatter(self) -> Tensor:
        """Its lower triangle, row by row."""
        return torch.cat([row[: i + 1] for i, row in enumerate(self.scatter)])

    def solve(self) -> None:
        """Bring the energy up to date with the statistics. A class with no example has infinite energy."""
        seen = self.counts > 0
        covariance = self.scatter / self.counts.sum()
        # With no variance at all, as with one image a class, this leaves the nearest mean.
        covariance.diagonal().add_(self.ridge * (float(covariance.diagonal().mean()) or 1.0))
        factor, failure = torch.linalg.cholesky_ex(covariance)  # reads the lower triangle only
        if failure:
            raise InputError(f"the covariance is singular at ridge={self.ridge}; raise it")
        self.centre.copy_(self.means[seen].mean(0))
        whitened = torch.linalg.solve_triangular(factor, (self.means[seen] - self.centre).T, upper=False)
        self.directions[seen] = torch.linalg.solve_triangular(factor.T, whitened, upper=True).T
        self.offsets[seen] = whitened.square().sum(0) / 2

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return (self.offsets - (features - self.centre) @ self.directions.T).gather(1, labels)


def unpacked(triangle: Tensor) -> Tensor:
    """The scatter of a `packed_scatter`."""
    size = isqrt(2 * len(triangle))
    return triangle.new_zeros(size, size).masked_scatter_(
        torch.ones(size, size, dtype=torch.bool).tril_(), triangle
    )


# Chosen on held-out training images of all classes of CIFAR-10 and CIFAR-100.
FILTERS, PATCH_SIZE, GRID, THRESHOLD = 448, 5, 3, 0.7
UPDATE_BATCH = 1000


class QuadraticEnergy(FrozenTrunkEnergy):
    """A Mahalanobis energy over patch features: linear discriminant analysis, learned in closed form.

    It stores no image and needs no pretraining. Use `learn` in place of a `ContinualLearner`.
    A `backbone` takes the place of the patch features, and of their four settings.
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
        ridge: float = 0.005,
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__(backbone or PatchFeatures(image_shape, filters, patch_size, grid, threshold))
        self.discriminant = StreamingDiscriminant(self.trunk.size, classes, ridge)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.discriminant(features, labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        if isinstance(self.trunk, PatchFeatures):
            self.trunk.fit(first_task, seed)

    def learn(
        self, split: TaskSplit, seed: int, progress: Callable[[int], object] | None = None
    ) -> AccuracyMatrix:
        """See each training image once, task by task. `progress` gets the number of images seen so far."""
        single_pass, rows = SinglePass(self, split, seed), []
        for step in range(single_pass.steps):
            if row := single_pass.take(step):
                rows.append(row)
            if progress:
                progress(int(self.discriminant.counts.sum()))
        return AccuracyMatrix(rows)


class SinglePass:
    """`QuadraticEnergy.learn`, a batch at a time. The energy's `state_dict()` and the step resume it."""

    def __init__(self, energy: QuadraticEnergy, split: TaskSplit, seed: int) -> None:
        if energy.discriminant.counts[split.learnt :].any():
            raise InputError("this energy has already learned from a stream; build a new one")
        self.energy, self.split, self.seed, self.inputs = energy, split, seed, TaskInputs(split, energy)
        self.inputs.check_memory(tasks_held=0)
        self.batches = [
            (task, slice(start, start + UPDATE_BATCH))
            for task, rows in enumerate(split.train_rows)
            for start in range(0, max(len(rows), 1), UPDATE_BATCH)
        ]
        self.steps, self._ahead = len(self.batches), Ahead()

    def _plan(self, step: int) -> Plan:
        task, positions = self.batches[step]
        labels = self.split.data.y_train[self.split.train_rows[task][positions]]
        return dict(enumerate(labels.unique(return_inverse=True, return_counts=True)))

    def take(self, step: int) -> list[float] | None:
        """Learn from one batch. If that ends a task, return the task's row of the accuracy matrix."""
        (task, positions), inputs = self.batches[step], self.inputs
        if step == 0 and not self.split.learnt:
            self.energy.prepare(self.split.data.x_train[self.split.train_rows[0]], self.seed)
        plan = self._ahead.take(step, self.steps, inputs.device, lambda steps: list(map(self._plan, steps)))
        self.energy.discriminant.merge(inputs.encode(inputs.images(task, positions)), *plan.values())
        if step + 1 < self.steps and self.batches[step + 1][0] == task:
            return None
        inputs.forget_before(task + 1)
        self.energy.discriminant.solve()
        return accuracy_row(inputs, task)


class GatedPatchEnergy(FrozenTrunkEnergy):
    """The label-gated head of `GatedConvEnergy` on the features of `QuadraticEnergy`, for gradient training.

    With equal settings and seed the features are the same. They are centred and scaled by the first task's.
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
        return self.gated((features - self.centre) / self.scale, labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        self.trunk.fit(first_task, seed)
        sample = scaling_sample(first_task, seed).to(self.centre.device)
        fit_scale(self.trunk(to_unit_range(sample)), self.centre, self.scale)
