"""Train a structured energy to imitate demonstrations, following Blondel et al."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from ebmlab.data.episodes import EpisodeData
from ebmlab.experiments.structured import SEARCH_KINDS, Structured
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class Imitation(Structured[EpisodeData]):
    """Learn a demonstrator's actions, scaled to [0, 1], and tune on the validation episodes."""

    kinds: ClassVar = {"data": ("episode data",), "energy": ("structured energy",), **SEARCH_KINDS}
    scoring: ClassVar = "ebmlab.scoring.imitation.ImitationScoring"

    def datamodule(self, dataset: EpisodeData, needed: Mapping[str, State]) -> Data:
        validation = torch.from_numpy(dataset.x_validation), torch.from_numpy(dataset.y_validation)
        grid = replace(self.grid(), select_by="squared_error")
        return self.search_on(dataset, grid, validation)
