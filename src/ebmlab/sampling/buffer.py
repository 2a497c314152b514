"""The replay buffer keeps the chains of persistent contrastive divergence between training steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ebmlab.conditions import check_batch, require_tensor
from ebmlab.errors import InputError
from ebmlab.randomness import on_device
from ebmlab.sampling.limits import Bounds, checked_bounds, fill_uniform


def uniform_noise(
    count: int, shape: Sequence[int], bounds: Bounds, generator: torch.Generator | None = None
) -> Tensor:
    """Draw a tensor of shape `(count, *shape)` uniformly between `bounds`, on the generator's device."""
    device = generator.device if generator else None
    return fill_uniform(torch.empty(count, *shape, device=device), bounds, generator)


class ReplayBuffer(nn.Module):
    """Stores past samples, first in and first out, so that new chains can start from them.

    Starting from earlier samples lets short chains add up to long ones over the course of training. The
    buffer is a module, so it is saved in checkpoints, and moves between devices with `to`.
    `len(buffer)` is the number of samples that it holds.

    Args:
        shape: The shape of one sample.
        capacity: The largest number of samples to keep. After that, each new one replaces the oldest.
        restart_rate: The probability that a chain starts from fresh noise instead of a stored sample.
        initial: The number of draws of noise with which the buffer begins.
        bounds: The (low, high) limits of the uniform noise, each a number or one for each column.
        generator: The source of the initial noise. By default it is PyTorch's global generator.
        condition_shape: For samples of E(x | c), the shape of one condition, such as `()` for a class
            number. The buffer then keeps each sample's condition, and never continues a chain under another.
        condition_dtype: The dtype of the conditions, such as `torch.long` for class numbers.

    Example:
        >>> from ebmlab.sampling import Langevin
        >>> buffer = ReplayBuffer(shape=(2,), initial=128)
        >>> sampler = Langevin(steps=10, step_size=0.1, noise="tied")
        >>> buffer.add(sampler(lambda x: x.square().sum(1), buffer.starts(32)))
        >>> len(buffer)
        160
    """

    storage: Tensor  # a ring, in which sample number n is at row n % capacity
    conditions: Tensor | None  # the condition of each row of `storage`
    has_condition: Tensor | None  # false for the initial noise, and for rows that are still empty

    def __init__(
        self,
        shape: Sequence[int],
        capacity: int = 8192,
        restart_rate: float = 0.05,
        initial: int = 128,
        bounds: Bounds = (-1.0, 1.0),
        generator: torch.Generator | None = None,
        *,
        condition_shape: Sequence[int] | None = None,
        condition_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if capacity < 1:
            raise InputError(f"a replay buffer's capacity must be positive, not {capacity}")
        if initial < 1:
            raise InputError(f"a replay buffer's initial size must be positive, not {initial}")
        if not 0 <= restart_rate <= 1:
            raise InputError(f"a replay buffer needs a restart_rate in [0, 1], not {restart_rate}")
        self.restart_rate = restart_rate
        self.bounds = checked_bounds(bounds, finite=True, may_meet=True)
        self.initial = min(initial, capacity)
        self.register_buffer("storage", torch.zeros(capacity, *shape))
        self.added = 0  # how many samples were ever stored, including the initial noise
        self.register_buffer("conditions", None)
        self.register_buffer("has_condition", None)
        self.add(uniform_noise(initial, shape, self.bounds, generator))
        if condition_shape is not None:
            self.conditions = torch.zeros(capacity, *condition_shape, dtype=condition_dtype)
            self.has_condition = torch.zeros(capacity, dtype=torch.bool)

    def __len__(self) -> int:
        return min(self.added, len(self.storage))

    def starts(
        self, count: int, generator: torch.Generator | None = None, *, condition: Tensor | None = None
    ) -> Tensor:
        """Draw starting points for new chains.

        Each is uniform noise with probability `restart_rate`, and otherwise a stored sample, drawn with
        replacement. With a condition, that sample is one that was stored under an equal condition, and the
        chain starts from noise if there is none.

        Args:
            count: The number of chains.
            generator: The source of randomness. By default it is PyTorch's global generator.
            condition: If the buffer has conditions, each chain's, with shape `(count, *condition_shape)`.

        Returns:
            A tensor of shape `(count, *shape)`, on the buffer's device.
        """
        self._check_condition(condition, count)
        shape = self.storage.shape[1:]
        device = self.storage.device
        generator = on_device(generator, device)
        restarts = torch.rand(count, generator=generator, device=device) < self.restart_rate
        if device.type == "cpu" and condition is None:
            noise = uniform_noise(int(restarts.sum()), shape, self.bounds, generator)
            rows = torch.randint(len(self), (count - len(noise),), generator=generator)
            return torch.cat([noise.to(self.storage), self.storage[rows]])
        # Counting the restarts would wait for the device, so each chain draws both of its possible starts.
        noise = fill_uniform(self.storage.new_empty(count, *shape), self.bounds, generator)
        if condition is None:
            rows = torch.randint(len(self), (count,), generator=generator, device=device)
        else:
            rows, found = self._draw_matching_rows(condition, generator)
            restarts |= ~found
        return _choose_rows(restarts, noise, self.storage[rows])

    def take_turns(self, fresh: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return the oldest samples as starting points, so that the stored chains advance in turn.

        The next `add` overwrites exactly these samples. So unlike with `starts`, no chain is duplicated.

        Args:
            fresh: New starting points, with shape `(count, *shape)`. A chain restarts from its row with
                probability `restart_rate`. All chains do so until the buffer is full and its initial
                noise has been overwritten.
            generator: The source of randomness. By default it is PyTorch's global generator.

        Returns:
            The starting points, with the shape of `fresh`.
        """
        check_batch(fresh, name="fresh")
        if self.conditions is not None:
            raise InputError("this buffer's chains have conditions, so call take_turns_with_conditions")
        if not self._holds_only_samples():
            return fresh
        restarts, rows = self._next_turn(len(fresh), generator)
        return _choose_rows(restarts, fresh, self.storage[rows])

    def take_turns_with_conditions(
        self, fresh: Tensor, condition: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Do what `take_turns` does in a conditional buffer. A chain that continues keeps its own condition.

        Args:
            fresh: New starting points, with shape `(count, *shape)`.
            condition: Their conditions, with shape `(count, *condition_shape)`.
            generator: The source of randomness. By default it is PyTorch's global generator.

        Returns:
            The starting points and their conditions, with the shapes of the arguments.
        """
        check_batch(fresh, name="fresh")
        self._check_condition(condition, len(fresh))
        if self.conditions is None or not self._holds_only_samples():
            return fresh, condition
        restarts, rows = self._next_turn(len(fresh), generator)
        starts = _choose_rows(restarts, fresh, self.storage[rows])
        return starts, _choose_rows(restarts, condition, self.conditions[rows])

    def add(self, samples: Tensor, *, condition: Tensor | None = None) -> None:
        """Store copies of the samples. If the buffer is full, they replace the oldest ones.

        Args:
            samples: Shape `(N, *shape)`. If N exceeds the capacity, only the last ones are kept.
            condition: If the buffer has conditions, each sample's, with shape `(N, *condition_shape)`.
        """
        check_batch(samples, name="samples")
        self._check_condition(condition, len(samples))
        self._write(self.storage, samples)
        if condition is not None and self.conditions is not None and self.has_condition is not None:
            self._write(self.conditions, condition)
            self._write(self.has_condition, self.has_condition.new_ones(len(samples)))
        self.added += min(len(samples), len(self.storage))

    def newest(self, count: int) -> Tensor:
        """Return copies of the most recently stored samples, the latest first.

        Args:
            count: The largest number of samples to return.

        Returns:
            A tensor of shape `(min(count, len(buffer)), *shape)`.
        """
        return self.storage[self._newest_rows(count)]

    def newest_conditions(self, count: int) -> Tensor | None:
        """Return the conditions of the samples that `newest` returns, or None if the buffer keeps none.

        Args:
            count: The largest number of conditions to return.

        Returns:
            A tensor of shape `(min(count, len(buffer)), *condition_shape)`. The initial noise has zeros.
        """
        return None if self.conditions is None else self.conditions[self._newest_rows(count)]

    def get_extra_state(self) -> Tensor:
        """Put the position in the ring into the state dict."""
        return torch.tensor(self.added)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the position in the ring from a state dict."""
        self.added = int(state)

    def _check_condition(self, condition: Tensor | None, rows: int) -> None:
        """Refuse a condition that the buffer cannot keep, and the lack of one that it needs."""
        if self.conditions is None:
            if condition is not None:
                raise InputError("this buffer keeps no conditions. Build it with a condition_shape.")
            return
        if condition is None:
            raise InputError("this buffer was built with a condition_shape, so each row needs a condition")
        require_tensor(condition, "a condition")
        shape = (rows, *self.conditions.shape[1:])
        if condition.shape != shape or condition.dtype != self.conditions.dtype:
            raise InputError(
                f"by this buffer's condition_shape and condition_dtype, the condition must be {shape} of "
                f"{self.conditions.dtype}, but it is {tuple(condition.shape)} of {condition.dtype}"
            )

    def _draw_matching_rows(
        self, condition: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Draw a stored row with each condition. Return the rows, and whether each condition had any."""
        assert self.conditions is not None
        assert self.has_condition is not None
        # The extra axis lets this flatten conditions of a single number too.
        equal = (condition[:, None] == self.conditions).unsqueeze(-1).flatten(2).all(2)
        matches_so_far = (equal & self.has_condition).cumsum(1)
        totals = matches_so_far[:, -1:]
        draws = torch.rand(totals.shape, generator=generator, device=totals.device)
        rows = torch.searchsorted(matches_so_far, (draws * totals).long() + 1)
        return rows[:, 0].clamp_max(len(self.storage) - 1), totals[:, 0] > 0

    def _newest_rows(self, count: int) -> Tensor:
        ages = torch.arange(min(count, len(self)), device=self.storage.device)
        return (self.added - 1 - ages) % len(self.storage)

    def _holds_only_samples(self) -> bool:
        """Tell whether the buffer is full, and its initial noise has been overwritten."""
        return self.added >= len(self.storage) + self.initial

    def _next_turn(self, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return which chains restart, and the rows of the oldest samples."""
        device = self.storage.device
        oldest_rows = (self.added + torch.arange(count, device=device)) % len(self.storage)
        draws = torch.rand(count, generator=on_device(generator, device), device=device)
        return draws < self.restart_rate, oldest_rows

    def _write(self, ring: Tensor, values: Tensor) -> None:
        """Copy values into a ring, from the position of the next sample."""
        capacity = len(ring)
        first_row = self.added % capacity
        until_the_end, wrapped_around = values.detach()[-capacity:].tensor_split([capacity - first_row])
        ring[first_row : first_row + len(until_the_end)] = until_the_end
        ring[: len(wrapped_around)] = wrapped_around


def _choose_rows(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Take each whole row from one of two batches, according to a mask of shape `(B,)`."""
    return torch.where(mask.view(len(mask), *[1] * (if_true.ndim - 1)), if_true, if_false)
