"""How far one concept's removal takes another concept with it."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ccs_diffusion.concept import Concept
from ccs_diffusion.fitting.calibration import change, difference
from ccs_diffusion.fitting.capture import Capture
from ccs_diffusion.fitting.sampling import HELD_OUT
from ccs_diffusion.templates import mentions


def interference(capture: Capture, concepts: Sequence[Concept], seed: int) -> Tensor:
    """[i, j]: how far removing i, with no gate, takes the predictions for j's captions towards those without j."""
    matrix, names = torch.zeros(len(concepts), len(concepts)), [c.settings["names"] for c in concepts]
    for j, scored in enumerate(concepts):
        others = list(chain(*names[:j], *names[j + 1 :]))
        pairs = list(zip(scored.captions["with"], scored.captions["without"], strict=True))
        pairs = [pair for pair in pairs if not mentions(pair[1], others)] or pairs
        wanted = difference(passes := capture.reseeded(seed).trials(pairs[:HELD_OUT]))
        for i, edited in enumerate(concepts):
            matrix[i, j] = change(capture.network, edited.moves["remove"], passes) @ wanted / wanted.square().sum()
    return matrix.nan_to_num(0, 0, 0)
