"""Input normalization layers for uint8 imagery, with 0 for unobserved."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from treecensus.models.architectures import CELL_PX, CONTEXT_CELLS


class FixedScaling(nn.Module):
    """Normalization by ImageNet's mean and standard deviation, as pretrained encoders expect."""

    def __init__(self, band_count: int) -> None:
        super().__init__()
        self.channels = band_count

    def forward(self, image: Tensor, trim: bool = False) -> Tensor:
        # Treat unobserved (0) as black (1), so that the distinction never affects a crown.
        return (image.clamp(min=1).float() - 115) / 57


class StandardScaling(nn.Module):
    """Z-scores from training-set statistics (0 where unobserved), plus a validity channel."""

    def __init__(self, means: Sequence[int], deviations: Sequence[int]) -> None:
        super().__init__()
        self.channels = len(means) + 1
        self.statistics: Tensor
        statistics = torch.tensor([means, deviations]).float()[..., None, None]
        self.register_buffer("statistics", statistics, persistent=False)

    def forward(self, image: Tensor, trim: bool = False) -> Tensor:
        observed, (mean, deviation) = image[:, :1] > 0, self.statistics.float()
        return torch.cat([(image - mean).div_(deviation).mul_(observed), observed], dim=1)


class LocalWhitening(nn.Module):
    """Whitening by local colour statistics, which is invariant to gain and offset.

    The channels are each band's z-score; the residual of each later band after regressing out the
    earlier ones, which separates dead crowns from shaded or sunlit live ones; and a validity mask.
    The statistics come from cells of a fixed grid, so they do not depend on the window.
    """

    # Variance regularizers, in uint8 and z-score units, so that uniform areas are not amplified.
    _NOISE, _RIDGE = 1.5**2, 0.003

    def __init__(self, band_count: int) -> None:
        super().__init__()
        self.channels = 2 * band_count

    def forward(self, image: Tensor, trim: bool = False) -> Tensor:
        """Whiten `image`; with `trim`, crop the border that only provides context."""
        with torch.autocast(image.device.type, enabled=False):
            observed = image.amax(dim=1, keepdim=True) > 1  # black counts as unobserved
            pixels = torch.cat([image * observed, observed.to(image.dtype)], dim=1)
            # (batch, cell row, cell column, band, pixel of the cell)
            cells = pixels.unfold(2, CELL_PX, CELL_PX).unfold(3, CELL_PX, CELL_PX)
            cells = cells.permute(0, 2, 3, 1, 4, 5).flatten(-2).float()
            # Sums of 256 products of uint8 values are exact in single precision, in any order.
            matrices = self._compute_matrices(_pool_moments(cells @ cells.mT, trim))
            if trim:
                cells = cells[:, CONTEXT_CELLS:-CONTEXT_CELLS, CONTEXT_CELLS:-CONTEXT_CELLS]
            values: Tensor = (cells.mT @ matrices.mT).unflatten(3, (CELL_PX, CELL_PX))
        return values.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)

    def _compute_matrices(self, moments: Tensor) -> Tensor:
        """Return each cell's matrix that maps (bands, observed) to the output channels."""
        moments = moments / moments[..., -1:, -1:].clamp(min=1)
        mean = moments[..., :-1, -1:]
        identity = torch.eye(mean.shape[-2], dtype=mean.dtype, device=mean.device)
        covariance = moments[..., :-1, :-1] - mean * mean.mT + self._NOISE * identity
        gain = covariance.diagonal(dim1=-2, dim2=-1).rsqrt()[..., None]
        z_scores = gain * torch.cat([identity.expand_as(covariance), -mean], dim=-1)
        factor = torch.linalg.cholesky_ex(covariance * gain * gain.mT + self._RIDGE * identity).L
        whitened = torch.linalg.solve_triangular(factor, z_scores, upper=False)
        observed_row = torch.zeros_like(z_scores[..., :1, :])
        observed_row[..., -1] = 1
        return torch.cat([z_scores, whitened[..., 1:, :], observed_row], dim=-2).float()


def _pool_moments(moments: Tensor, trim: bool) -> Tensor:
    """Sum `moments` over each cell's neighbourhood. The values are integers, so this is exact."""
    total = moments.double()
    for axis in (1, 2):
        if not trim:
            zeros = torch.zeros_like(total.narrow(axis, 0, 1))
            padding = zeros.repeat_interleave(CONTEXT_CELLS, axis)
            total = torch.cat([padding, total, padding], axis)
        total = total.unfold(axis, 2 * CONTEXT_CELLS + 1, 1).sum(-1)
    return total
