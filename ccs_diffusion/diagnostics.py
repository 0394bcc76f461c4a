"""How separable a model's concepts are, from their files alone."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean

import torch
from torch import Tensor

from ccs_diffusion.concept import Concept


def _require_one_background(concepts: Sequence[Concept]) -> None:
    for other in concepts:
        if not other.moves["remove"].maps:
            raise ValueError(f"{other.label} is a baseline's, and has no subspace. Fit it with the default method.")
        if other.settings["background_hash"] != concepts[0].settings["background_hash"]:
            raise ValueError(
                f"{concepts[0].label} and {other.name!r} were whitened differently, so angles between them mean "
                "nothing. Fit both on one model with the same background, seed and picture size."
            )


def squared_cosines(first: Concept, second: Concept) -> dict[str, Tensor]:
    """By site, those of the principal angles between the two subspaces: 1 is a shared direction."""
    _require_one_background([first, second])
    own, theirs = first.moves["remove"].maps, second.moves["remove"].maps
    return {site: g.subspace.squared_cosines(theirs[site].subspace) for site, g in own.items() if site in theirs}


def overlap(concepts: Sequence[Concept]) -> Tensor:
    """[i, j]: the mean squared cosine of the principal angles between i and j, over the sites of both."""
    means = [fmean(float(x.mean()) for x in squared_cosines(*two).values()) for two in product(concepts, repeat=2)]
    return torch.tensor(means).view(len(concepts), len(concepts))


def spectra(concept: Concept) -> dict[str, Tensor]:
    """By site, each concept coordinate's share of the whitened differences."""
    return {site: g.subspace.spectrum for site, g in concept.moves["remove"].maps.items()}
