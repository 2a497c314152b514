"""Experience replay from a reservoir."""

from dataclasses import replace

import torch
from torch import Tensor

from ebmlab.continual.inputs import TaskInputs
from ebmlab.continual.methods import Batch, FineTuning
from ebmlab.data.labelled import check_size
from ebmlab.errors import require_positive
from ebmlab.randomness import stream


class ExperienceReplay(FineTuning):
    """Fine-tuning on each batch together with as many examples from a memory of `capacity`.

    The memory is a uniform sample of the stream so far, so it needs no task boundaries. It holds
    images as they were before augmentation, or their features when those are cached.
    """

    memory: Tensor
    memory_labels: Tensor
    offered: Tensor

    def __init__(self, capacity: int = 500) -> None:
        super().__init__()
        require_positive(capacity=capacity)
        self.capacity = capacity

    def allocate(self, inputs: TaskInputs) -> None:
        blank = inputs.blank()
        check_size(f"a replay memory of {self.capacity} examples", self.capacity * blank.nbytes)
        self.register_buffer("memory", blank.new_zeros(self.capacity, *blank.shape))
        self.register_buffer("memory_labels", torch.zeros(self.capacity, dtype=torch.int64))
        self.register_buffer("offered", torch.tensor(0))

    def extend(self, batch: Batch) -> Batch:
        generator = stream(batch.seed, "replay", batch.step)
        held = min(int(self.offered), self.capacity)
        rows = torch.randperm(held, generator=generator)[: len(batch.labels)]
        x = torch.cat([batch.x, self.memory[rows]])
        labels = torch.cat([batch.labels, self.memory_labels[rows].cpu()])
        self._offer(batch, generator)
        return replace(batch, x=x, labels=labels)

    def _offer(self, batch: Batch, generator: torch.Generator) -> None:
        draws = torch.rand(len(batch.labels), generator=generator, dtype=torch.float64).tolist()
        for row, draw in enumerate(draws):
            earlier = int(self.offered) + row
            slot = earlier if earlier < self.capacity else int(draw * (earlier + 1))
            if slot < self.capacity:
                self.memory[slot], self.memory_labels[slot] = batch.x[row], batch.labels[row]
        self.offered += len(draws)
