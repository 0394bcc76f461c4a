"""A gate for text, which is written token by token: how far each token is like those of the concept's pairs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ccs_diffusion.core.background import Whitening
from ccs_diffusion.core.moments import shrink

SHRINKAGE = 0.5
PAIRS = 0.25  # their share of the pooled covariance
SHUT, OPEN = 0.4, 0.7  # scores, where the background's mean has 0 and the pairs' has 1


@dataclass(frozen=True)
class TokenGate:
    """A token's edit is multiplied by clamp(wᵀh + b, 0, 1), site by site."""

    directions: dict[str, Tensor]  # w [d]
    offsets: dict[str, float]  # b

    def __call__(self, site: str, h: Tensor) -> Tensor:
        return (h @ self.directions[site] + self.offsets[site]).clamp(0, 1)


def discriminant(tokens: Tensor, background: Whitening) -> tuple[Tensor, float]:
    """Fisher's w and b between the pairs' tokens [n, d] and the background."""
    tokens, mean, root = tokens.double(), background.mean[0].double(), background.root.double()
    gap, covariance = tokens.mean(0) - mean, torch.lerp(root @ root.T, tokens.T.cov(correction=0), PAIRS)
    w = torch.linalg.solve(shrink(covariance, 2**30, SHRINKAGE), gap)
    w = w / (w @ gap).clamp(min=1e-12) / (OPEN - SHUT)
    return w.float(), float(-mean @ w) - SHUT / (OPEN - SHUT)
