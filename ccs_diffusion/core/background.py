"""What a site's activations are like on generic captions. It depends on the model, not on the concept."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ccs_diffusion.core.moments import Moments, clip_outliers, shrink, solver
from ccs_diffusion.core.sites import Activations, Source
from ccs_diffusion.core.tokens import Packed, joined

WAITING = 4  # times their width: tokens are gathered, since every merge into the moments costs d² on the CPU
NEUTRAL = 1024  # about how many tokens are kept as they are


@dataclass(frozen=True)
class Whitening:
    mean: Tensor  # μ [..., 1, d]
    root: Tensor  # L [..., d, d], lower triangular, with LLᵀ the shrunk Σ

    def __call__(self, delta: Tensor) -> Tensor:
        """L⁻¹δ for each of the rows [..., n, d]."""
        return torch.linalg.solve_triangular(self.root.mT, delta, upper=True, left=False)

    def shrunk(self, amount: float) -> Whitening:
        """With Σ taken further towards its diagonal."""
        covariance = self.root @ self.root.mT
        diagonal = covariance.diagonal(dim1=-2, dim2=-1).diag_embed()
        return Whitening(self.mean, torch.linalg.cholesky(covariance.lerp_(diagonal, amount)))


class WhiteningFitter:
    def __init__(self) -> None:
        self.moments, self.device = Moments(), torch.device("cpu")
        self.waiting: list[Packed] = []

    def update(self, tokens: Tensor) -> None:
        self.device = tokens.device
        self.waiting.append(Packed.of(tokens.flatten(0, -2)))
        if sum(len(x.spread) for x in self.waiting) >= WAITING * tokens.shape[-1]:
            self._merge()

    def _merge(self) -> None:
        if self.waiting:
            self.moments.update(joined(self.waiting, self.device))
            self.waiting.clear()

    def result(self) -> Whitening:
        self._merge()
        root = torch.linalg.cholesky(shrink(self.moments.covariance.to(solver(self.device)), self.moments.count))
        return Whitening(self.moments.mean.float()[None], root.float().contiguous().cpu())


@dataclass(frozen=True)
class Background:
    heads: Whitening
    output: Whitening
    neutral: dict[Source, Packed]  # a few tokens of u and of h
    band: Tensor  # theirs


class BackgroundFitter:
    def __init__(self, rows: int) -> None:
        """`rows` is how many there will be in all."""
        self.heads, self.output = WhiteningFitter(), WhiteningFitter()
        self.keep = max(NEUTRAL // rows, 1)
        self.neutral: dict[Source, list[Packed]] = {"heads": [], "output": []}
        self.bands: list[Tensor] = []

    def update(self, seen: Activations, band: Tensor) -> None:
        self.projected, u = seen.projected, clip_outliers(seen.heads)
        self.heads.update(u)
        h = clip_outliers(seen.output) if seen.projected else u
        if seen.projected:
            self.output.update(h)
        if sum(map(len, self.bands)) < NEUTRAL:
            for kept, x in zip(self.neutral.values(), (u, h), strict=True):
                kept.append(Packed.of(x[:, : self.keep].flatten(0, 1)))
            self.bands.append(band.repeat_interleave(min(self.keep, u.shape[1])).cpu())

    def result(self) -> Background:
        heads, neutral = self.heads.result(), {key: Packed.of(joined(x, "cpu")) for key, x in self.neutral.items()}
        return Background(heads, self.output.result() if self.projected else heads, neutral, torch.cat(self.bands))
