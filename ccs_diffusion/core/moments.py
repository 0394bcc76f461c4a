"""Streamed statistics of tokens: products in float32 where the tokens are, sums in float64 on the CPU."""

import torch
from torch import Tensor

SHRINKAGE = 0.05
OUTLIER = 10.0  # times the median token's size; a concept's own tokens stay below it


def on_host(x: Tensor) -> Tensor:
    return x.detach().cpu().double()


def solver(device: torch.device) -> torch.device:
    """Where to work in float64, which Apple's GPUs lack."""
    return torch.device("cpu") if device.type == "mps" else device


def rms(x: Tensor) -> Tensor:
    """The size of each channel of tokens [..., n, d], as [..., 1, d]. It is never 0."""
    return x.square().mean(-2, keepdim=True).sqrt().clamp(min=1e-12)


def outlier_scale(x: Tensor) -> Tensor:
    """Factors [rows, tokens, 1] that cap the tokens of x [rows, tokens, d] at OUTLIER times their row's median size.

    Huge channels are first brought down to the typical channel's scale, so that they hide no outlier.
    """
    channels = x[:, :: max(x.shape[1] // 16, 1) | 1].abs().median(1, keepdim=True).values
    size = (x / channels.maximum(channels.median(2, keepdim=True).values)).norm(dim=2, keepdim=True)
    return (OUTLIER * size.median(1, keepdim=True).values / size).nan_to_num(1.0).clamp(max=1)


def clip_outliers(x: Tensor) -> Tensor:
    x = x.float()
    return x * outlier_scale(x)


def shrink(covariance: Tensor, count: int, least: float = SHRINKAGE) -> Tensor:
    """(1 - s) Σ + s diag(Σ), with a floor under the variance of channels that never move.

    s is `least`, or more where Σ comes from few tokens for its width, as at a pooled site.
    """
    variance, amount = covariance.diagonal(), max(least, len(covariance) / (len(covariance) + count))
    floor = 1e-6 * variance.median() + 1e-12 * variance.max() + 1e-20
    return (1 - amount) * covariance + (amount * variance.maximum(floor)).diag()


class Moments:
    """Count, mean and scatter of a stream of vectors, merged pairwise (Chan, Golub and LeVeque)."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.scatter = torch.zeros((), dtype=torch.float64)

    def update(self, x: Tensor) -> None:
        """Merge vectors [..., d]."""
        x = x.flatten(0, -2)
        mean = x.mean(0)
        centred = x - mean  # centring first keeps a large mean from swamping the variance
        shift, total = on_host(mean) - self.mean, self.count + len(x)
        scatter = on_host(centred.T @ centred).add_(self.scatter)
        self.scatter = scatter.addr_(shift, shift, alpha=self.count * len(x) / total)
        self.mean = self.mean + shift * len(x) / total
        self.count = total

    @property
    def covariance(self) -> Tensor:
        return self.scatter / self.count
