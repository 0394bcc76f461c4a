"""A gate for text, which is written token by token: how far the latest tokens are like those of the concept's pairs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.core.background import Whitening
from ccs_diffusion.core.moments import shrink

SHRINKAGE = 0.3
PARTING = 12  # how many tokens more one counts as, where a pair is about to differ
NEUTRAL, TYPICAL = -1.0, 7 / 3  # the mean scores of the background's tokens and of the pairs'
SHUT, OPEN = 3.0, 7.0  # evidence, which is a sum of scores
DECAY, WINDOW = 0.9, 16  # of that sum

# A column holds the weights of one run of tokens, oldest first, that ends at the latest.
RUNS = torch.tensor([[DECAY**age] * WINDOW for age in range(WINDOW)], dtype=torch.float32).triu().flip(0)
ALONE = torch.tensor([[3.5]], dtype=torch.float32)  # where earlier tokens are out of reach, one stands for several


@dataclass(frozen=True)
class TokenGate:
    """Site by site, a token's score is wᵀh + b."""

    directions: dict[str, Tensor]  # w [d]
    offsets: dict[str, float]  # b

    def __call__(self, site: str, h: Tensor, runs: Tensor = RUNS) -> Tensor:
        """How far it is open at each token of one text [n, d]."""
        scores = h @ self.directions[site] + self.offsets[site]
        return opened(scores[None, :, None], len(h), runs).flatten()


def opened(scores: Tensor, count: int, runs: Tensor) -> Tensor:
    """From 0 to 1, at the last `count` tokens of `scores` [rows, tokens, gates]. A token that is left out scores 0.

    The evidence is the sum over the best run, as in Page's CUSUM: one token like the concept's is often chance, yet
    neutral text before a run does not hold the gate shut.
    """
    latest = F.pad(scores, (0, 0, count + len(runs) - 1 - scores.shape[1], 0))
    evidence = (latest.unfold(1, len(runs), 1) @ runs).amax(-1)
    return ((evidence - SHUT) / (OPEN - SHUT)).clamp(0, 1)


def discriminant(tokens: Tensor, parting: Tensor, background: Whitening) -> tuple[Tensor, float]:
    """Fisher's w and b between the pairs' tokens [n, d] and the background.

    A model decides for or against the concept at the few `parting` tokens [n], before it shows in the text. The
    pairs' own covariance keeps their scores together, so it counts for as much as their number allows.
    """
    tokens, mean, root = tokens.double(), background.mean[0].double(), background.root.double()
    gaps, (n, d) = tokens - mean, tokens.shape
    covariance = torch.lerp(root @ root.T, tokens.T.cov(correction=0), n / (n + 2 * d))
    w = torch.linalg.solve(shrink(covariance, 2**30, SHRINKAGE), (1 + PARTING * parting.double()) @ gaps)
    w = w / (w @ gaps.mean(0)).clamp(min=1e-12) * (TYPICAL - NEUTRAL)
    return w.float(), float(NEUTRAL - mean @ w)
