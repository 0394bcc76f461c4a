"""Optimal transport in concept coordinates, one coordinate at a time."""

import torch
from torch import Tensor

from ccs_diffusion.core.maps import BANDS, Map
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.trees import rounded

TOWARDS_IDENTITY = 1e-3  # the weight of ‖A - I‖², in whitened units


def coupling(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The optimal plan between samples [n, k] and [m, k], per coordinate: matched quantiles, and their mass."""
    n, m = len(source), len(target)
    ends = torch.cat([torch.arange(1, n + 1) * m, torch.arange(1, m + 1) * n]).unique().to(source.device)
    mass = ends.diff(prepend=ends.new_zeros(1)) / (n * m)
    return source.sort(0).values[(ends - 1) // m], target.sort(0).values[(ends - 1) // n], mass[:, None].to(source)


def wasserstein(source: Tensor, target: Tensor) -> Tensor:
    """The squared 2-Wasserstein distance of each coordinate, for samples of any two sizes."""
    x, y, mass = coupling(source, target)
    return (mass * (x - y).square()).sum(0)


def sorted_regression(source: Tensor, target: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Each coordinate's slope, drawn towards 1 by `ridge`, and how far its mean moves."""
    x, y, mass = coupling(source, target)
    x_mean, y_mean = (mass * x).sum(0), (mass * y).sum(0)
    variance, covariance = ((mass * (x - x_mean) * other).sum(0) for other in (x - x_mean, y - y_mean))
    return ((covariance + ridge) / (variance + ridge)).nan_to_num(1, 1, 1), y_mean - x_mean


def fit_transport(source: Tensor, target: Tensor, subspace: Subspace) -> Map:
    """g(z) = Az + c with A diagonal, by regressing the target's sorted coordinates on the source's."""
    R = rounded(subspace.read)
    slope, shift = sorted_regression((source @ R).double(), (target @ R).double(), TOWARDS_IDENTITY)
    read = rounded(R * (slope - 1))
    offset = shift.float() - source.mean(0) @ read
    return Map(subspace, "output", read, offset.repeat(BANDS, 1)).rounded()
