"""Train and predict with the generalized Fenchel-Young losses of Blondel et al. (2022).

A network computes an input v. A coupling Φ(v, p) scores a prediction p against it, and a regulariser Ω(p)
keeps p well behaved on a convex domain. `Argmax(phi, omega)` predicts the p that maximises Φ(v, p) - Ω(p),
and a loss, called as `loss(argmax, v, y)`, trains the network towards the targets y.

In all shapes, k is the length of one prediction, and `...` stands for any batch axes. A row is one entry of
the batch.
"""

from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.couplings import (
    Bilinear,
    Coupling,
    InputConvex,
    LinearCoupling,
    LogSumExp,
    Maxout,
    Pairwise,
    Probabilistic,
    Quadratic,
    Rectifier,
    Spen,
)
from ebmlab.fenchel_young.criteria import ClassificationLoss, EntmaxLoss, SparsemaxLoss
from ebmlab.fenchel_young.domains import Box, Domain, Reals, Simplex
from ebmlab.fenchel_young.label_sets import LikelihoodLoss, likeliest_labels
from ebmlab.fenchel_young.losses import (
    CrossEntropyLoss,
    EnergyLoss,
    FenchelYoungLoss,
    PerceptronLoss,
    SquaredErrorLoss,
)
from ebmlab.fenchel_young.mappings import Entmax, Sparsemax, entmax, sparsemax
from ebmlab.fenchel_young.models import (
    ConcaveSpenEnergy,
    LinearEnergy,
    PairwiseEnergy,
    SpenEnergy,
    StructuredEnergy,
    UnaryEnergy,
)
from ebmlab.fenchel_young.omegas import Gini, NoOmega, Omega, Shannon, SquaredNorm, Tsallis
from ebmlab.fenchel_young.rank_one import RankOneRoot
from ebmlab.fenchel_young.solver_base import Solution
from ebmlab.fenchel_young.solvers import AutoSolver, ClosedForm, CoordinateAscent, ProjectedGradient

__all__ = [
    "Argmax",
    "AutoSolver",
    "Bilinear",
    "Box",
    "ClassificationLoss",
    "ClosedForm",
    "ConcaveSpenEnergy",
    "CoordinateAscent",
    "Coupling",
    "CrossEntropyLoss",
    "Domain",
    "EnergyLoss",
    "Entmax",
    "EntmaxLoss",
    "FenchelYoungLoss",
    "Gini",
    "InputConvex",
    "LikelihoodLoss",
    "LinearCoupling",
    "LinearEnergy",
    "LogSumExp",
    "Maxout",
    "NoOmega",
    "Omega",
    "Pairwise",
    "PairwiseEnergy",
    "PerceptronLoss",
    "Probabilistic",
    "ProjectedGradient",
    "Quadratic",
    "RankOneRoot",
    "Reals",
    "Rectifier",
    "Shannon",
    "Simplex",
    "Solution",
    "Sparsemax",
    "SparsemaxLoss",
    "Spen",
    "SpenEnergy",
    "SquaredErrorLoss",
    "SquaredNorm",
    "StructuredEnergy",
    "Tsallis",
    "UnaryEnergy",
    "entmax",
    "likeliest_labels",
    "sparsemax",
]
