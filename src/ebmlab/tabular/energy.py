"""An energy for the rows of a table, which is a sum of exactly normalised energies for their columns."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ebmlab.errors import InputError
from ebmlab.learners.ensemble import Ensemble, require_counts
from ebmlab.regression.layers import compressed
from ebmlab.tabular.layers import ALL, MaskedLinear, MaskedTrunk

FLAGGED_SHARE = 0.05  # of the held-out rows, which lie above the threshold for outliers
MAX_NOISE = 0.4
TYPICAL_NOISE = 0.1  # The network sees the logarithm of the noise relative to this.
REDRAWN_PER_NOISE = 0.1  # At noise σ, a category is drawn again, uniformly, with this probability times σ.
# In this share of the training rows, up to half of the cells are hidden, so that any cell may be missing.
INCOMPLETE_SHARE = 0.1
DEGREES_OF_FREEDOM = 8
LOG_T_NORMALISER = (
    math.lgamma((DEGREES_OF_FREEDOM + 1) / 2)
    - math.lgamma(DEGREES_OF_FREEDOM / 2)
    - math.log(DEGREES_OF_FREEDOM * math.pi) / 2
)
MAX_LOGIT = 30.0
MAX_LINKED_COLUMNS = 512  # The direct links between numeric columns grow with the square of their number.
MAX_COLUMNS_AND_CATEGORIES = 10_000
ROWS_AT_ONCE = 256


class TableEnergy(Ensemble):
    """An energy E(x) for rows of numbers and categories, whose partition function is exactly 1.

        exp(-E(x)) = mean over members of Π over columns j of p(x_j | the columns before j)

    Each member is a masked network with its own order of the columns. It gives a mixture of Student's t
    densities for a number, and a softmax for a category. It learns the rows under many levels of noise, and
    is then used at the lowest. The features that a diversity regulariser sees are the last hidden layer.

    A row has one entry for each column: a standardised number, the index of a category, or NaN if missing.

    Args:
        categories: For each column, its number of categories, or 0 if it is numeric. Index 0 stands for any
            category that training did not have, and is never sampled.
        members: The number of networks, which are computed together.
        width: The number of units in each layer.
        blocks: The number of residual blocks.
        components: The number of components in the density of each number.
        dropout: The share of each block's hidden units that is dropped in training.
        noise: The lowest level of noise, in standard deviations of a column. No finer detail is resolved.

    Attributes:
        threshold: The `outlier_energy` that 5% of the held-out rows exceed.

    Example:
        >>> energy = TableEnergy(categories=[0, 0, 4]).eval()
        >>> rows = energy.sample(7)
        >>> rows.shape, energy(rows).shape
        (torch.Size([7, 3]), torch.Size([7]))
    """

    kind = "table energy"

    def __init__(
        self,
        categories: Sequence[int],
        members: int = 4,
        width: int = 128,
        blocks: int = 1,
        components: int = 2,
        dropout: float = 0.1,
        noise: float = 0.01,
    ) -> None:
        super().__init__()
        columns = len(categories)
        require_counts(columns=columns, members=members, width=width, blocks=blocks, components=components)
        if columns + sum(categories) > MAX_COLUMNS_AND_CATEGORIES:
            raise InputError(
                f"the table has {columns:,} columns and {sum(categories):,} categories, past the limit of "
                f"{MAX_COLUMNS_AND_CATEGORIES:,} together. Drop some columns, or merge rare categories."
            )
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be in [0, 1), not {dropout}")
        if not 1e-5 <= noise <= MAX_NOISE:
            raise InputError(f"noise must be from 1e-5 to {MAX_NOISE}, not {noise}")
        self.components = components
        self.noise = noise

        counts = torch.tensor(list(categories))
        self.numeric = _constant((counts == 0).nonzero()[:, 0])
        self.nominal = _constant(counts.nonzero()[:, 0])
        self.counts = _constant(counts[self.nominal])
        # The categories of all nominal columns lie side by side, as inputs and as outputs.
        self.starts = _constant(self.counts.cumsum(0) - self.counts)
        self.owners = _constant(torch.repeat_interleave(self.counts))

        # Every second member takes the reverse of the order before it.
        orders = [torch.randperm(columns) for _ in range(math.ceil(members / 2))]
        ranks = torch.stack([each for order in orders for each in (order, columns - 1 - order)][:members])
        self.ranks: Tensor = nn.Buffer(ranks)
        of_numbers = ranks[:, self.numeric]
        of_categories = ranks[:, self.nominal[self.owners]]
        of_noise = torch.zeros_like(ranks[:, :1])
        inputs = torch.cat([of_numbers + 1, of_categories + 1, ranks + 1, of_noise], 1)
        hidden = (torch.arange(width) * columns // width).expand(members, -1)
        self.trunk = MaskedTrunk(inputs, hidden, blocks, dropout)
        self.number_head = MaskedLinear(hidden, of_numbers.repeat(1, 3 * components), gain=0.1)
        self.category_head = MaskedLinear(hidden, of_categories, gain=0.1)
        is_linked = 1 < len(self.numeric) <= MAX_LINKED_COLUMNS
        self.links = MaskedLinear(of_numbers + 1, of_numbers, gain=0.01) if is_linked else None

        self.typical_energies: Tensor = nn.Buffer(torch.zeros(columns))
        self.threshold: Tensor = nn.Buffer(torch.tensor(0.0))

    def forward(self, x: Tensor) -> Tensor:
        """Compute each row's energy, which is minus the log density of the cells that it has.

        Args:
            x: Rows, with shape `(B, columns)`.

        Returns:
            The energies, with shape `(B,)`.
        """
        return _mixed(self.column_energies(x))

    def outlier_energy(self, x: Tensor) -> Tensor:
        """Compute the energy, with each missing cell counted at its column's mean energy.

        Without that, rows with more missing cells would have energies on another scale.

        Args:
            x: Rows, with shape `(B, columns)`.

        Returns:
            The energies, with shape `(B,)`. For a complete row, this is the result of `forward`.
        """
        return self(x) + (x.isnan() * self.typical_energies).sum(1)

    def column_energies(self, x: Tensor) -> Tensor:
        """Compute -log p(x_j | the columns before j) under each member.

        Args:
            x: Rows, with shape `(B, columns)`.

        Returns:
            A tensor of shape `(members, B, columns)`, which is 0 where a cell is missing.
        """
        return self._energies(x, x.new_full((len(x), 1), self.noise))[0]

    def losses(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's negative log-likelihood of the rows under random noise, and its features."""
        (x,) = batch
        level, incompleteness = torch.rand_like(x[:, :1]), torch.rand_like(x[:, :1]) / INCOMPLETE_SHARE
        noise = self.noise * (MAX_NOISE / self.noise) ** level
        noisy = x + noise * torch.randn_like(x)
        codes = x[:, self.nominal]
        is_redrawn = (torch.rand_like(codes) < REDRAWN_PER_NOISE * noise) & ~codes.isnan()
        noisy[:, self.nominal] = torch.where(
            is_redrawn, (torch.rand_like(codes) * self.counts).floor(), codes
        )
        is_hidden = torch.rand_like(x) < (1 - incompleteness) / 2
        energies, features = self._energies(noisy.masked_fill(is_hidden, math.nan), noise)
        return energies.sum(2).mean(1), features

    def calibrate(self, *held_out: Tensor) -> float:
        """Set the columns' mean energies and the threshold from held-out rows, and return the NLL there."""
        (x,) = held_out
        by_column = torch.cat([self.column_energies(rows) for rows in x.split(ROWS_AT_ONCE)], 1)
        is_missing = x.isnan()
        self.typical_energies.copy_(by_column.mean(0).sum(0) / (~is_missing).sum(0).clamp_min(1))
        energies = _mixed(by_column)
        completed = energies + (is_missing * self.typical_energies).sum(1)
        self.threshold.copy_(completed.quantile(1 - FLAGGED_SHARE))
        return float(energies.mean())

    @torch.no_grad()
    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw independent rows, one column after another. No chain is needed.

        Args:
            count: The number of rows.
            generator: The source of the noise. By default it is PyTorch's global generator.

        Returns:
            Complete rows, with shape `(count, columns)`.
        """
        x = self.threshold.new_zeros(count, self.ranks.shape[1])
        chosen = torch.randint(len(self.ranks), (count,), generator=generator, device=x.device)
        for member in chosen.unique().tolist():
            x[chosen == member] = self._sample_member(x[chosen == member], member, generator)
        return x

    def _sample_member(self, x: Tensor, member: int, generator: torch.Generator | None) -> Tensor:
        """Overwrite the columns of `x` with draws, in the order of one member."""
        members = slice(member, member + 1)
        noise = x.new_full((len(x), 1), self.noise)
        numeric, nominal = self.numeric.tolist(), self.nominal.tolist()
        for column in self.ranks[member].argsort().tolist():
            inputs = self._inputs(x, noise)
            features = self.trunk(inputs, members)
            if column in nominal:
                position = nominal.index(column)
                seen = slice(self.starts[position] + 1, self.starts[position] + self.counts[position])
                logits = self.category_head(features, members, seen)[0].clamp(-MAX_LOGIT, MAX_LOGIT)
                x[:, column] = 1 + torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
            else:
                only = slice(numeric.index(column), None, len(numeric))
                mixtures = self._mixtures(inputs, features, noise, members, only)
                logits, location, scale = (part[0, :, :, 0] for part in mixtures)
                component = torch.multinomial(logits.softmax(1), 1, generator=generator)
                normal = x.new_empty(1 + DEGREES_OF_FREEDOM, len(x), 1).normal_(generator=generator)
                student = normal[0] / normal[1:].square().mean(0).sqrt()
                x[:, column] = (location + scale * student).gather(1, component)[:, 0]
        return x

    def _energies(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the columns' energies at a level of noise `(B, 1)` for each row, and the features."""
        inputs = self._inputs(x, noise)
        features = self.trunk(inputs)
        filled = x.nan_to_num(0)
        energies = features.new_zeros(len(features), *x.shape)
        if len(self.numeric):
            logits, location, scale = self._mixtures(inputs, features, noise)
            z = (filled[:, None, self.numeric] - location) / scale
            log_t = LOG_T_NORMALISER - (DEGREES_OF_FREEDOM + 1) / 2 * torch.log(
                1 + z * z / DEGREES_OF_FREEDOM
            )
            log_densities = (logits + log_t - scale.log()).logsumexp(2) - logits.logsumexp(2)
            energies = energies.index_copy(2, self.numeric, -log_densities)
        if len(self.nominal):
            weights = self.category_head(features).clamp(-MAX_LOGIT, MAX_LOGIT).exp()
            chosen = weights.gather(2, self._category_positions(filled).expand(len(weights), -1, -1))
            totals = torch.zeros_like(chosen).index_add(2, self.owners, weights)
            redrawn = REDRAWN_PER_NOISE * noise
            probabilities = (1 - redrawn) * chosen / totals + redrawn / self.counts
            energies = energies.index_copy(2, self.nominal, -probabilities.log())
        return energies.masked_fill(x.isnan(), 0), features

    def _inputs(self, x: Tensor, noise: Tensor) -> Tensor:
        """Join the numbers, the categories' indicators, the marks of missing cells, and the noise."""
        is_missing = x.isnan().to(x.dtype)
        indicators = x.new_zeros(len(x), len(self.owners))
        indicators.scatter_(1, self._category_positions(x.nan_to_num(0)), 1 - is_missing[:, self.nominal])
        numbers = compressed(x[:, self.numeric])
        return torch.cat([numbers, indicators, is_missing, (noise / TYPICAL_NOISE).log()], 1)

    def _category_positions(self, x: Tensor) -> Tensor:
        return self.starts + x[:, self.nominal].long()

    def _mixtures(
        self, inputs: Tensor, features: Tensor, noise: Tensor, members: slice = ALL, columns: slice = ALL
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, locations and scales of numeric columns, each `(members, B, components, n)`."""
        outputs = self.number_head(features, members, columns).unflatten(2, (3, self.components, -1))
        logits, location, scale = outputs.unbind(2)
        # The components start apart, so that they do not all learn the same thing.
        location = location + torch.linspace(-0.5, 0.5, self.components, device=location.device)[:, None]
        if self.links:
            numbers = inputs[:, : len(self.numeric)].expand(len(features), -1, -1)
            location = location + self.links(numbers, members, columns)[:, :, None]
        return logits, location, softplus(scale) + noise[:, :, None]


def _mixed(column_energies: Tensor) -> Tensor:
    """Return the energy of the members' mean density, given the result of `column_energies`."""
    return math.log(len(column_energies)) - (-column_energies.sum(2)).logsumexp(0)


def _constant(values: Tensor) -> Tensor:
    """Return a buffer that follows from the constructor's arguments, and so is not saved."""
    return nn.Buffer(values, persistent=False)
