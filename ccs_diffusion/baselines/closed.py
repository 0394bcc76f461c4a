"""Baselines that are statistics of each caption's mean activation. `source` has the concept and `target` lacks it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.core.background import Whitening
from ccs_diffusion.core.steers import Projection, Steer, Units
from ccs_diffusion.core.transport import sorted_regression


@dataclass(frozen=True)
class Means:
    """One site's output, averaged over tokens and over the steps of a generation."""

    captions: Tensor  # [captions, d]
    bands: Tensor  # [BANDS, d]


@dataclass(frozen=True)
class Sides:
    source: Means
    target: Means
    whitening: Callable[[], Whitening]


def _shift(shift: Tensor) -> Units:
    return Units(torch.zeros_like(shift), shift)


def mean_difference(sides: Sides) -> Steer:
    return _shift(sides.target.captions.mean(0) - sides.source.captions.mean(0))


def iti_c(sides: Sides) -> Steer:
    """Along the normal of a logistic regression, by the deviation of the activations along it."""
    x = torch.cat([sides.source.captions, sides.target.captions])
    x, sign = x - x.mean(0), torch.where(torch.arange(len(x)) < len(sides.source.captions), -1.0, 1.0)
    scaled, w = F.pad(x / x.square().mean().sqrt().clamp(min=1e-12), (0, 1), value=1), torch.zeros(x.shape[1] + 1)
    optimiser = torch.optim.LBFGS([w.requires_grad_()], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        (value := F.softplus(-sign * (scaled @ w)).sum() + w[:-1].square().sum() / 2).backward()
        return value

    optimiser.step(loss)
    normal = F.normalize(w.detach()[:-1], dim=0)
    return _shift((x @ normal).std() * normal)


def aura(sides: Sides) -> Steer:
    """Each unit that is higher with the concept is multiplied by 2 (1 - AUROC)."""
    source, target = sides.source.captions.T.contiguous(), sides.target.captions.T.sort().values.contiguous()
    below = sum(torch.searchsorted(target, source, side=side).float() for side in ("left", "right"))
    auroc = torch.as_tensor(below).mean(1) / (2 * target.shape[1])
    return Units((1 - 2 * auroc).clamp(max=0), torch.zeros_like(auroc))


def lin_act(sides: Sides) -> Steer:
    """A regression of the sorted target on the sorted source, unit by unit, inside the source's range."""
    x = sides.source.captions
    slope, shift = sorted_regression(x, sides.target.captions, ridge=0)
    return Units(slope - 1, shift - (slope - 1) * x.mean(0), torch.stack(x.aminmax(dim=0)))


def casteer(sides: Sides) -> Steer:
    s = F.normalize(sides.source.bands - sides.target.bands, dim=1)
    return Projection(s, s, torch.zeros(s.shape[1]), keep_norm=True)


def leace(sides: Sides) -> Steer:
    """The same projection in whitened space: it reads with Σ⁻¹s / sᵀΣ⁻¹s, about the neutral mean."""
    s, whitening = sides.source.bands - sides.target.bands, sides.whitening()
    read = torch.cholesky_solve(s.T, whitening.root).T
    return Projection(
        (read / (read * s).sum(1, keepdim=True)).nan_to_num(0, 0, 0), s, whitening.mean[0], keep_norm=False
    )


SOLVERS = {
    "actadd": mean_difference, "caa": mean_difference, "mean-act": mean_difference, "iti-c": iti_c, "aura": aura,
    "lin-act": lin_act, "casteer": casteer, "leace": leace,
}  # fmt: skip
LAYER_AFTER_LAYER = ("mean-act", "lin-act")


def fit_steers(
    method: str,
    collect: Callable[[Sequence[str], Mapping[str, Steer]], dict[str, Means]],
    pairs: Sequence[tuple[str, str]],
    whitening: Callable[[str], Whitening],
) -> dict[str, Steer]:
    """`collect` runs captions through the model with the given steers in place."""
    source, target = zip(*(pairs[:1] if method == "actadd" else pairs), strict=True)
    wanted, steers = collect(target, {}), dict[str, Steer]()
    for site in wanted:
        if not steers or method in LAYER_AFTER_LAYER:
            seen = collect(source, steers)
        steers[site] = SOLVERS[method](Sides(seen[site], wanted[site], lambda site=site: whitening(site)))  # type: ignore[misc]
    return steers
