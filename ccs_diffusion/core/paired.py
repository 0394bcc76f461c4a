"""The default map, in closed form: tokens with the concept move to their twins, and tokens without it stay.

Tensors have a leading dimension that runs over sites of one width.
"""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.core.background import Background
from ccs_diffusion.core.maps import BANDS, Map
from ccs_diffusion.core.sites import Source
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.tokens import Twins
from ccs_diffusion.core.trees import part, rounded

RIDGE = 1e-6
SOURCES: tuple[Source, ...] = ("output", "heads")
BROAD = 0.8  # the shrinkage of Σ for reading h: with less, the map keys on faint traces of the very word
MUCH_MORE = 0.15  # of the held-out difference
CLOSE = 0.01  # of the held-out difference: the first candidate within this of the best one is taken


def one_hot(band: Tensor) -> Tensor:
    return F.one_hot(band, BANDS).float()


class HeldOut:
    """Measures moves on tokens that they were not fitted to. Huge channels count like the others."""

    def __init__(self, tokens: Twins[Tensor], subspace: Subspace, background: Background) -> None:
        unit = background.output.root.norm(dim=-1)
        delta, E = tokens.delta / unit[:, None], subspace.write / unit[..., None]
        self.total, self.along, self.gram = delta.square().sum((1, 2)), delta @ E, E.mT @ E

    def explained(self, present: Tensor, absent: Tensor) -> Tensor:
        """1 - (‖δ + E y(with)‖² + ‖E y(without)‖²) / ‖δ‖², for the moves y [sites, n, k] of either side."""
        cost = 2 * present * self.along + present @ self.gram * present + absent @ self.gram * absent
        return (-cost.sum((1, 2)) / self.total).nan_to_num(0, 0, 0)


class Fitted(NamedTuple):
    map: Map
    explained: float  # its share of the held-out difference
    basis: Tensor  # [d, k]: the directions that it reads among


def _fit_reading(
    source: Source,
    fitted: Twins[Tensor],
    checked: Twins[Tensor],
    background: Background,
    subspace: Subspace,
    test: HeldOut,
    choose_rank: bool,
) -> list[Fitted]:
    """Each site's least-squares map g(z) - z = A Bᵀ(x - μ) + c, where x is the source and B its concept's read basis.

    The held-out tokens choose between one c and one per band, and how much of B to read: less wins where there
    are few tokens to learn from, as at a pooled site. With `choose_rank` they choose how much of E to write, too.
    """
    whitening = background.heads if source == "heads" else background.output.shrunk(BROAD)
    rank, mean = subspace.write.shape[-1], whitening.mean
    B = Subspace.fit(whitening, fitted.of(source)[1], rank).read

    def features(x: Tensor, band: Tensor) -> Tensor:
        return torch.cat([(x - mean) @ B, one_hot(band)], dim=-1).double()

    def sides(t: Twins[Tensor]) -> tuple[Tensor, Tensor]:
        x, delta = t.of(source)
        return features(x + delta, t.band), features(x, t.band)

    present, absent = sides(fitted)
    neutral = features(background.neutral[source].unpack(mean.device), background.band)
    gram = sum(x.mT @ x / x.shape[1] for x in (present, absent, neutral))
    target = -present.mT @ (fitted.delta @ subspace.read).double() / present.shape[1]

    small = sorted({min(2**i, rank) for i in range(rank.bit_length() + 1)})
    sizes = [(k, k) for k in small] if choose_rank else [(rank, k) for k in (rank, max(rank // 2, 1), 1)]
    options = list(product(sizes, (torch.ones(BANDS, 1), torch.eye(BANDS))))
    held_out, solutions, shares = sides(checked), [], []
    for (written, read), offsets in options:
        T = torch.block_diag(torch.eye(B.shape[-1])[:, :read], offsets).to(target)  # the features that it may use
        W = T @ torch.linalg.solve(T.T @ gram @ T + RIDGE * torch.eye(T.shape[1]).to(T), T.T @ target)
        W[..., written:] = 0
        solutions.append(W.float())
        shares.append(test.explained(*((x @ W).float() for x in held_out)))

    results = []
    for site, share in enumerate(torch.stack(shares, dim=1).tolist()):
        best = next(i for i, x in enumerate(share) if x >= max(share) - CLOSE)
        written = options[best][0][0]
        W = solutions[best][site, :, :written]
        read = rounded(B[site] @ W[:-BANDS])
        g = Map(part(subspace.first(written), site), source, read.cpu(), (W[-BANDS:] - mean[site] @ read).cpu())
        results.append(Fitted(g.rounded(), share[best], part(B, site)))
    return results


def fit_paired(
    fitted: Twins[Tensor], checked: Twins[Tensor], background: Background, subspace: Subspace, choose_rank: bool = False
) -> list[Fitted]:
    """Each site reads h broadly, unless reading u sharply explains much more.

    Other words for the concept come through other heads, and meet only in h. The pairs cannot show that.
    """
    test = HeldOut(checked, subspace, background)
    broad, sharp = (_fit_reading(x, fitted, checked, background, subspace, test, choose_rank) for x in SOURCES)
    return [u if u.explained > h.explained + MUCH_MORE else h for h, u in zip(broad, sharp, strict=True)]
