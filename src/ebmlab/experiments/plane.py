"""This experiment learns a density on the plane, as in Laakom et al.'s Swiss roll experiment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ebmlab.data.points import BOX, PointSet
from ebmlab.errors import InputError
from ebmlab.experiments.density import DENSITY_KINDS, VALIDATION_BATCH, Density
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class PlaneDensity(Density[PointSet]):
    """Fits a density on the plane, where the likelihood is exact. See configs/module/plane.yaml."""

    kinds: ClassVar = {"data": ("points",), **DENSITY_KINDS}
    scoring: ClassVar = "ebmlab.scoring.plane.PlaneScoring"
    bounds: ClassVar = BOX

    @classmethod
    def sizes_of(cls, dataset: PointSet) -> dict[str, Any]:
        return {"input_shape": tuple(dataset.train.shape[1:]), "dataset_size": len(dataset.train)}

    def datamodule(self, dataset: PointSet, needed: Mapping[str, State]) -> Data:
        validation = dataset.validation.split(VALIDATION_BATCH)
        return Data(self.steps, self.rows_of(dataset.train), validation)

    def check(self, data: Data) -> str:
        bounds = tuple(getattr(self.sampler, "bounds", BOX))
        if bounds != BOX:
            raise InputError(
                f"sampler.bounds is {list(bounds)}, but the points lie in {list(BOX)}. "
                "For Langevin on the plane, use sampler=sgld"
            )
        return super().check(data)
