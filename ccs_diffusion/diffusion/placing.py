"""Makes room for what an edit puts in.

A replacement goes where the object was: the layout forms unedited, and the removal shows where the object is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ccs_diffusion.concept import Edit
from ccs_diffusion.core.maps import Map, Stack
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.diffusion.schedule import Schedule

LAYOUT = 0.2  # the share of a typical generation that decides where things go
GAIN = 2.0  # the replacement has to be drawn over an object that has begun to form


def clearing(edits: Sequence[Edit]) -> Iterator[Edit]:
    """A gated removal beside each adding, so that a prompt that already has the concept does not get it twice."""
    removed = {e.concept.name for e in edits if e.action != "add"}
    for e in edits:
        if e.action == "add" and e.concept.gate and e.concept.name not in removed:
            strength = torch.tensor(e.strength).clamp(0, 1).mean().item()
            yield replace(e, action="remove", strength=strength, gate=True)


def in_place(e: Edit) -> bool:
    """A style is everywhere, and needs no place."""
    return e.action == "replace" and e.concept.kind == "object"


def layout_level(schedule: Schedule, timesteps: Tensor) -> float:
    """The noise level by which the layout has formed, or that of the last step if none comes so late."""
    return float(schedule.level(timesteps.min().maximum(schedule.time(torch.tensor([1 - LAYOUT])))))


class Placed:
    """One site's adding map, weighted at each token by how large the removal was there when the edit began."""

    def __init__(self, edit: int, removal: Map, adding: Map) -> None:
        self.removal, self.adding = Stack.of([(edit, removal)]), Stack.of([(edit, adding)])
        self.where = adding.read.new_zeros(1, 1, 1)  # [rows, tokens, 1], and 0 until a row's edit begins

    def __call__(self, rows: slice, band: Tensor, strengths: Tensor, seen: Activations) -> Tensor:
        seen = seen.at(rows)
        size = self.removal.change(seen, band, strengths).norm(dim=2, keepdim=True)
        now = GAIN * size / size.amax(1, keepdim=True).clamp(min=1e-20)
        self.where = torch.where(self.where.any(1, keepdim=True), self.where, now)
        return self.where * self.adding.change(seen, band, strengths)
