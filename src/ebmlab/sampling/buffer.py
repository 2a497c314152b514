"""The replay buffer of persistent contrastive divergence."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.randomness import on_device


def uniform_noise(
    count: int, shape: Sequence[int], bounds: tuple[float, float], generator: torch.Generator | None = None
) -> Tensor:
    """Draw a tensor of shape `(count, *shape)` uniformly between `bounds`, on the generator's device."""
    device = generator.device if generator else None
    return torch.empty(count, *shape, device=device).uniform_(*bounds, generator=generator)


class ReplayBuffer(nn.Module):
    """A first-in, first-out store of past samples, from which new chains start.

    Starting from earlier samples lets short chains add up to long ones over the course of training. The
    buffer is a module, so it is saved in checkpoints, and moves between devices with `to`.
    `len(buffer)` is the number of samples that it holds.

    Args:
        shape: The shape of one sample.
        capacity: The largest number of samples to keep. After that, each new one replaces the oldest.
        restart_rate: The probability that a chain starts from fresh noise instead of a stored sample.
        initial: The number of draws of noise with which the buffer begins.
        bounds: The (low, high) limits of the uniform noise.
        generator: The source of the initial noise. By default it is PyTorch's global generator.

    Example:
        >>> from ebmlab.sampling import Langevin
        >>> buffer = ReplayBuffer(shape=(2,), initial=128)
        >>> sampler = Langevin(steps=10, step_size=0.1, noise="tied")
        >>> buffer.add(sampler(lambda x: x.square().sum(1), buffer.starts(32)))
        >>> len(buffer)
        160
    """

    storage: Tensor  # a ring, in which sample number n is at row n % capacity

    def __init__(
        self,
        shape: Sequence[int],
        capacity: int = 8192,
        restart_rate: float = 0.05,
        initial: int = 128,
        bounds: tuple[float, float] = (-1.0, 1.0),
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if capacity < 1:
            raise InputError(f"a replay buffer's capacity must be positive, not {capacity}")
        if initial < 1:
            raise InputError(f"a replay buffer's initial size must be positive, not {initial}")
        if not 0 <= restart_rate <= 1:
            raise InputError(f"a replay buffer needs a restart_rate in [0, 1], not {restart_rate}")
        self.restart_rate = restart_rate
        self.bounds = bounds
        self.initial = min(initial, capacity)
        self.register_buffer("storage", torch.zeros(capacity, *shape))
        self.added = 0  # how many samples were ever stored, including the initial noise
        self.add(uniform_noise(initial, shape, bounds, generator))

    def __len__(self) -> int:
        return min(self.added, len(self.storage))

    def starts(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw starting points for new chains.

        Each is uniform noise with probability `restart_rate`, and otherwise a stored sample, drawn with
        replacement.

        Args:
            count: The number of chains.
            generator: The source of randomness. By default it is PyTorch's global generator.

        Returns:
            A tensor of shape `(count, *shape)`, on the buffer's device.
        """
        shape = self.storage.shape[1:]
        device = self.storage.device
        generator = on_device(generator, device)
        restarts = torch.rand(count, generator=generator, device=device) < self.restart_rate
        if device.type == "cpu":
            noise = uniform_noise(int(restarts.sum()), shape, self.bounds, generator)
            rows = torch.randint(len(self), (count - len(noise),), generator=generator)
            return torch.cat([noise.to(self.storage), self.storage[rows]])
        # Counting the restarts would wait for the device, so each chain draws both of its possible starts.
        noise = self.storage.new_empty(count, *shape).uniform_(*self.bounds, generator=generator)
        rows = torch.randint(len(self), (count,), generator=generator, device=device)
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
        capacity = len(self.storage)
        if self.added < capacity + self.initial:
            return fresh
        device = self.storage.device
        oldest_rows = (self.added + torch.arange(len(fresh), device=device)) % capacity
        draws = torch.rand(len(fresh), generator=on_device(generator, device), device=device)
        return _choose_rows(draws < self.restart_rate, fresh, self.storage[oldest_rows])

    def add(self, samples: Tensor) -> None:
        """Store copies of the samples. If the buffer is full, they replace the oldest ones.

        Args:
            samples: Shape `(N, *shape)`. If N exceeds the capacity, only the last ones are kept.
        """
        capacity = len(self.storage)
        samples = samples.detach()[-capacity:]
        first_row = self.added % capacity
        until_the_end, wrapped_around = samples.tensor_split([capacity - first_row])
        self.storage[first_row : first_row + len(until_the_end)] = until_the_end
        self.storage[: len(wrapped_around)] = wrapped_around
        self.added += len(samples)

    def newest(self, count: int) -> Tensor:
        """Return copies of the most recently stored samples, the latest first.

        Args:
            count: The largest number of samples to return.

        Returns:
            A tensor of shape `(min(count, len(buffer)), *shape)`.
        """
        ages = torch.arange(min(count, len(self)), device=self.storage.device)
        return self.storage[(self.added - 1 - ages) % len(self.storage)]

    def get_extra_state(self) -> Tensor:
        """Put the position in the ring into the state dict."""
        return torch.tensor(self.added)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the position in the ring from a state dict."""
        self.added = int(state)


def _choose_rows(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Take each whole row from one of two batches, according to a mask of shape `(B,)`."""
    return torch.where(mask.view(len(mask), *[1] * (if_true.ndim - 1)), if_true, if_false)
