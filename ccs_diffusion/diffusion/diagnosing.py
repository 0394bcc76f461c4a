"""Where in a picture an edit acts."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.core.sites import Activations, Tap
from ccs_diffusion.diffusion.calls import Call
from ccs_diffusion.diffusion.denoiser import is_image
from ccs_diffusion.diffusion.steering import Steering


class Watching(Steering):
    """Leaves the generation unedited, and adds up, token by token, the size of what the edits would write."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sizes: dict[str, Tensor] = {}  # by site, [pictures, tokens]

    def taps(self, call: Call) -> dict[str, Tap]:
        self.call = call
        return {site: partial(self._watch, site, tap) for site, tap in super().taps(call).items()}

    def _watch(self, site: str, tap: Tap, seen: Activations) -> Tensor:
        edited, rows = tap(seen._replace(output=seen.output.clone())), self.call.prompted(self.pictures)
        if is_image(site):
            size = (edited - seen.output)[rows].float().norm(dim=2) / seen.output[rows].float().norm(dim=2).mean()
            self.sizes[site] = self.sizes.get(site, 0) + size
        return seen.output

    def heat(self, height: int, width: int) -> Tensor:
        """[pictures, height, width], from 0 to each picture's hottest 1. It is all 0 where no gate opened."""
        heat = torch.zeros(self.pictures, 1, height, width)
        for size in self.sizes.values():
            # A site's grid is the picture's, halved some times and rounded up. Any further tokens are padding, or
            # belong to a reference picture.
            halved = ((math.ceil(height / 2**n), math.ceil(width / 2**n)) for n in range(8))
            grid = next(shape for shape in halved if math.prod(shape) <= size.shape[1])
            heat += F.interpolate(
                size[:, None, : math.prod(grid)].cpu().unflatten(2, grid), (height, width), mode="bilinear"
            )
        return (heat / heat.amax((2, 3), keepdim=True)).nan_to_num()[:, 0]
