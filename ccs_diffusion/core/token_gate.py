"""A gate for text, which is written token by token: how far each token is like those of the concept's pairs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.core.background import Whitening
from ccs_diffusion.core.moments import shrink

SHRINKAGE = 0.3
PAIRS = 0.25  # their share of the pooled covariance
PARTING = 12  # how many tokens more one counts as, where a pair is about to differ
DECAY, WINDOW = 0.7, 16  # of the mean over the latest tokens
SHUT, OPEN = 0.41, 0.71  # scores, where the background's mean has 0 and the pairs' has 1


@dataclass(frozen=True)
class TokenGate:
    """A token's edit is multiplied by clamp(s, 0, 1), site by site, where s is the recent mean of wᵀh + b."""

    directions: dict[str, Tensor]  # w [d]
    offsets: dict[str, float]  # b

    def __call__(self, site: str, h: Tensor) -> Tensor:
        """For tokens that each stand alone."""
        return (h @ self.directions[site] + self.offsets[site]).clamp(0, 1)


def openings(scores: Tensor, count: int, weights: Tensor) -> Tensor:
    """At the last `count` tokens, by gate. A row of `scores` [rows, tokens, gates + 1] ends in 1, or is 0 if left out.

    `weights` are those of the latest tokens, oldest first. One token like the concept's is often chance.
    """
    latest = F.pad(scores, (0, 0, count + len(weights) - 1 - scores.shape[1], 0))
    sums = latest.unfold(1, len(weights), 1) @ weights
    return (sums[..., :-1] / sums[..., -1:].clamp(min=1)).clamp(0, 1)


def discriminant(tokens: Tensor, parting: Tensor, background: Whitening) -> tuple[Tensor, float]:
    """Fisher's w and b between the pairs' tokens [n, d] and the background.

    A model decides for or against the concept at the few `parting` tokens [n], before it shows in the text.
    """
    tokens, mean, root = tokens.double(), background.mean[0].double(), background.root.double()
    gaps, covariance = tokens - mean, torch.lerp(root @ root.T, tokens.T.cov(correction=0), PAIRS)
    w = torch.linalg.solve(shrink(covariance, 2**30, SHRINKAGE), (1 + PARTING * parting.double()) @ gaps)
    w = w / (w @ gaps.mean(0)).clamp(min=1e-12) / (OPEN - SHUT)
    return w.float(), float(-mean @ w) - SHUT / (OPEN - SHUT)
