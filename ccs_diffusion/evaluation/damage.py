"""Whether an edit ruined a picture. A ruined picture lacks the concept too, and must not pass for a removal."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL.Image import Image

SIDE = 128  # of the middle crop that grain is measured on
DARK, FLAT = 10, 0.1  # an 8-bit value; and a share of the references' contrast
GRAIN, NOISE = 12, 30  # 8-bit steps between neighbours: the least that is ever noise, and noise for certain
GRAINIER = 2  # times the references' steps
SHARP, FADED = 12, 1 / 3  # the least 8-bit step that is an edge; and a share of the references' edges
BURNT = 0.4  # the further share of values that are clipped at 0 or 255


class Pixels(NamedTuple):
    brightest: float
    contrast: float
    grain: float
    clipped: float
    edges: float

    @classmethod
    def of(cls, image: Image) -> Self:
        whole = np.asarray(image.convert("RGB"))
        top, left = (max(side - SIDE, 0) // 2 for side in whole.shape[:2])
        middle, step = whole[top : top + SIDE, left : left + SIDE].astype(float), max(len(whole) // SIDE, 1)
        x = whole[::step, ::step]
        grain = np.mean([np.median(np.abs(np.diff(middle, axis=axis))) for axis in (0, 1)])
        edges = np.mean([np.quantile(np.abs(np.diff(x.astype(float), axis=axis)).max(2), 0.99) for axis in (0, 1)])
        tones = np.quantile(x, 0.99), x.std((0, 1)).mean()
        return cls(*map(float, (*tones, grain, np.isin(x, (0, 255)).mean(), edges)))


def visible_damage(edited: Pixels, references: Sequence[Pixels], wanted: Pixels | None = None) -> str:
    """Its name, or "". The references are unedited pictures, so a night scene or a fine texture is not damage.

    `wanted` is the one without the concept: only it can say that the picture should not be blank or soft.
    """
    most = Pixels(*np.max(references, axis=0)) if references else None
    if edited.brightest < DARK and not any(x.brightest < DARK for x in references):
        return "black"
    if wanted and edited.contrast < FLAT * min(x.contrast for x in (wanted, *references)):
        return "blank"
    if wanted and (edges := min(x.edges for x in (wanted, *references))) > SHARP and edited.edges < FADED * edges:
        return "washed out"
    if edited.grain > (max(GRAIN, GRAINIER * most.grain) if most else NOISE):
        return "noisy"
    return "burnt" if most and edited.clipped > BURNT + most.clipped else ""
