"""An ensemble of small networks, each of which maps a table's row x to an energy over the target y."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from ebmlab.errors import InputError
from ebmlab.learners.ensemble import Ensemble, require_counts
from ebmlab.regression.distribution import TiltedMixture, student_t
from ebmlab.regression.layers import MemberLinear, TableTrunk

MIN_SCALE = 1e-3  # in standard deviations of the target; without it, repeated targets have no best density
# Calibration tries these factors on the scales, and these weights of the flexible head.
WIDENINGS = [2 ** (power / 5) for power in range(-3, 13)]
FLEXIBLE_SHARES = [0.005, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 0.995]
ONE_STANDARD_ERROR = 0.5  # how far a log-likelihood falls at that distance from its maximum


class RegressionEnergy(Ensemble):
    """An energy E(x, y) for a standardised numeric target, whose partition function over y is exact.

    Each member has a trunk and two heads, and both heads maximise the likelihood. The plain head gives a
    Student's t density. The flexible head gives a `TiltedMixture` around the plain head's location. On its
    own, a flexible density explains errors of its location as noise, and then learns the location poorly.

    The model's density is the mean over members and heads. `calibrate` sets the weight of the flexible heads,
    and one factor on all scales. The features that a diversity regulariser sees are the input of `head`.

    Args:
        features: The number of input columns. They should be standardised, and may be NaN.
        members: The number of networks, which are computed together.
        width: The number of units in each layer.
        blocks: The number of residual blocks.
        components: The number of components of each flexible head.
        bins: The number of linear pieces in each component's energy.
        dropout: The share of each block's hidden units that is dropped in training.

    Example:
        >>> energy = RegressionEnergy(features=3).eval()
        >>> x, y = torch.randn(5, 3), torch.randn(5)
        >>> energy(x, y).shape, energy.predictive(x).sample(7).shape
        (torch.Size([5]), torch.Size([5, 7]))
    """

    kind = "regression energy"

    def __init__(
        self,
        features: int,
        members: int = 4,
        width: int = 64,
        blocks: int = 2,
        components: int = 2,
        bins: int = 8,
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        require_counts(
            features=features, members=members, width=width, blocks=blocks, components=components, bins=bins
        )
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be in [0, 1), not {dropout}")
        self.components = components
        self.trunk = TableTrunk(features, members, width, blocks, dropout)
        # The plain head has a location and a scale. Each component has those two and its knots.
        self.head = MemberLinear(members, width, 2 + components * (3 + bins), gain=0.1)
        self.widening: Tensor = nn.Buffer(torch.tensor(1.0))
        self.flexible_share: Tensor = nn.Buffer(torch.tensor(0.5))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the energy of each pair. It is already normalised, so it equals -log p(y | x).

        Args:
            x: Standardised features, with shape `(B, features)`.
            y: Standardised targets, with shape `(B,)`.

        Returns:
            The energies, with shape `(B,)`.
        """
        return self.predictive(x).energy(y.reshape(len(x), 1))[:, 0]

    def predictive(self, x: Tensor) -> TiltedMixture:
        """Return the calibrated density of the target.

        Args:
            x: Standardised features, with shape `(B, features)`.

        Returns:
            One density for each row, whose components are those of all members and heads.
        """
        plain, flexible = self._ensemble_densities(x)
        knots = [plain.knots - torch.log1p(-self.flexible_share), flexible.knots - self.flexible_share.log()]
        return TiltedMixture(
            torch.cat([plain.location, flexible.location], -1),
            self.widening * torch.cat([plain.scale, flexible.scale], -1),
            torch.cat(knots, -2),
        )

    def losses(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's negative log-likelihood, averaged over its heads, and its features."""
        x, y = batch
        features = silu(self.trunk(x))
        location, scale, flexible = self._heads(features)
        plain_log_density, _ = student_t(y[:, None], location, scale)
        return -(plain_log_density + flexible.log_density(y[:, None])).mean((1, 2)) / 2, features

    def calibrate(self, *held_out: Tensor) -> float:
        """Choose the widening and the heads' weights on held-out rows, and return the NLL there."""
        x, y = held_out
        by_head = []
        for density in self._ensemble_densities(x):
            widened = (
                TiltedMixture(density.location, factor * density.scale, density.knots) for factor in WIDENINGS
            )
            by_head.append(torch.stack([each.log_density(y[:, None])[:, 0] for each in widened]))
        plain, flexible = by_head
        shares = x.new_tensor(FLEXIBLE_SHARES)[:, None, None]
        log_likelihoods = torch.logaddexp(plain + torch.log1p(-shares), flexible + shares.log()).sum(-1)
        # A Beta(2, 2) prior keeps a few rows from choosing one head by chance.
        log_prior = (shares * (1 - shares)).log()[..., 0]
        share = int((log_likelihoods + log_prior).amax(1).argmax())
        # The same rows choose the checkpoint, so they favour too narrow a density. The widest one within a
        # standard error of the best makes up for that, and differs less from it the more rows there are.
        is_plausible = log_likelihoods[share] >= log_likelihoods[share].max() - ONE_STANDARD_ERROR
        widening = max(is_plausible.nonzero()[:, 0].tolist(), default=0)  # None is, after a divergence.
        self.flexible_share.fill_(FLEXIBLE_SHARES[share])
        self.widening.fill_(WIDENINGS[widening])
        return -float(log_likelihoods[share, widening]) / len(y)

    def _heads(self, features: Tensor) -> tuple[Tensor, Tensor, TiltedMixture]:
        """Return the plain head's location and scale, each `(members, B, 1)`, and the flexible densities."""
        outputs = self.head(features)
        location = outputs[..., :1]
        scale = softplus(outputs[..., 1:2]) + MIN_SCALE
        flexible = outputs[..., 2:].unflatten(-1, (self.components, -1))
        # The components start at different scales, so that they do not all learn the same thing.
        offsets = torch.linspace(-1, 1, self.components, device=outputs.device)
        scales = softplus(flexible[..., 1] + offsets) + MIN_SCALE
        return location, scale, TiltedMixture(location.detach() + flexible[..., 0], scales, flexible[..., 2:])

    def _ensemble_densities(self, x: Tensor) -> tuple[TiltedMixture, TiltedMixture]:
        """Return the mean density of the plain heads and that of the flexible ones, before calibration."""
        location, scale, flexible = self._heads(silu(self.trunk(x)))
        plain = TiltedMixture(location, scale, torch.zeros_like(flexible.knots[..., :1, :]))
        return plain.averaged(), flexible.averaged()
