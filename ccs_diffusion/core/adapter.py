"""An affine map with trainable parameters: the adapter's full matrix, or transport's diagonal."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ccs_diffusion.core.maps import Map, Move
from ccs_diffusion.core.moments import rms
from ccs_diffusion.core.trees import map_tensors, moved


class Adapter(nn.Module):
    """The start's move plus unit · (ΔAᵀf + Δc), where f are the coordinates in `basis`, standardised on `tokens`.

    The parameters begin at 0 and are all of about one scale, so one learning rate suits every model and site.
    """

    def __init__(self, start: Map, basis: Tensor, tokens: Tensor, delta: Tensor, form: str) -> None:
        """`form` is "diagonal", "full" or "free", which also trains where the map writes."""
        super().__init__()
        self.start, self.origin = start, nn.Buffer(tokens.mean(0, keepdim=True))
        self.basis = nn.Buffer(basis / rms((tokens - self.origin) @ basis))
        self.unit = nn.Buffer(rms(delta @ start.subspace.read))
        rank = start.write.shape[1]
        self.matrix = nn.Parameter(torch.zeros(rank) if form == "diagonal" else torch.zeros(basis.shape[1], rank))
        self.bias = nn.Parameter(torch.zeros_like(start.offset))
        self.away = nn.Parameter(torch.zeros_like(start.write)) if form == "free" else None

    def forward(self) -> Map:
        self.start = moved(self.start, self.bias.device)
        change = self.basis @ (self.matrix.diag() if self.matrix.ndim == 1 else self.matrix) * self.unit
        offset = self.start.offset + self.bias * self.unit - self.origin @ change
        write = self.start.write
        free = None if self.away is None else write + self.away * rms(write.T).T
        return replace(self.start, read=self.start.read + change, offset=offset, free=free)

    def result(self) -> Map:
        return moved(map_tensors(torch.detach, self()).rounded_about(self.origin), "cpu")


class Adapters(nn.Module):
    """One for each site."""

    def __init__(self, by_site: dict[str, Adapter], gain: float) -> None:
        super().__init__()
        self.by_site, self.gain, self.registered = by_site, gain, nn.ModuleList(by_site.values())

    def forward(self) -> Move:
        return Move({site: adapter() for site, adapter in self.by_site.items()}, self.gain)

    def result(self) -> Move:
        return Move({site: adapter.result() for site, adapter in self.by_site.items()}, self.gain)
