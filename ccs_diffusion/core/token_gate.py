"""A gate for text, which is written token by token: how far the latest tokens are like those of the pairs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.core.background import Whitening
from ccs_diffusion.core.moments import shrink

SHRINKAGE = 0.5
PAIRS = 0.25  # their share of the pooled covariance
SHUT, OPEN = 0.38, 0.53  # scores, where the background's mean has 0 and the pairs' has 1
# One token says too little: the gate would flicker in neutral text, and shut within an opinion.
WINDOW, FADING = 24, 0.85  # the tokens that are read, and each one's weight against the next one's


@dataclass(frozen=True)
class TokenGate:
    """A token's edit is multiplied by clamp(wᵀh̄ + b, 0, 1), site by site, with h̄ the latest tokens' weighted mean."""

    directions: dict[str, Tensor]  # w [d]
    offsets: dict[str, float]  # b

    def __call__(self, site: str, h: Tensor) -> Tensor:
        """How far it is open at each of a text's tokens [n, d]."""
        scores = (h @ self.directions[site] + self.offsets[site])[None, :, None]
        return opening(votes(scores, torch.ones(1, len(h), dtype=torch.bool)), torch.arange(len(h))[None])[0, :, 0]


def votes(scores: Tensor, counted: Tensor) -> Tensor:
    """Scores [rows, tokens, gates], followed by a 1 to count them with. A token that does not count has all 0."""
    return F.pad(scores, (0, 1), value=1).where(counted[..., None], 0)


def opening(table: Tensor, positions: Tensor) -> Tensor:
    """[rows, tokens, gates], at some positions [rows, tokens] of texts whose votes are in the table."""
    windows = F.pad(table, (0, 0, WINDOW - 1, 0)).unfold(1, WINDOW, 1)
    rows, age = torch.arange(len(table), device=table.device), torch.arange(WINDOW - 1, -1, -1, device=table.device)
    recent = windows[rows[:, None], positions] @ FADING**age
    return (recent[..., :-1] / recent[..., -1:].clamp(min=1e-6)).clamp(0, 1)


def discriminant(tokens: Tensor, background: Whitening) -> tuple[Tensor, float]:
    """Fisher's w and b between the pairs' tokens [n, d] and the background."""
    tokens, mean, root = tokens.double(), background.mean[0].double(), background.root.double()
    gap, covariance = tokens.mean(0) - mean, torch.lerp(root @ root.T, tokens.T.cov(correction=0), PAIRS)
    w = torch.linalg.solve(shrink(covariance, 2**30, SHRINKAGE), gap)
    w = w / (w @ gap).clamp(min=1e-12) / (OPEN - SHUT)
    return w.float(), float(-mean @ w) - SHUT / (OPEN - SHUT)
