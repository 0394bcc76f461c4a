"""An edit at one site: a small map whose value is a move inside the concept's subspace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ccs_diffusion.core.sites import Activations, Source
from ccs_diffusion.core.steers import Delta, Steer
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.trees import map_tensors, moved, rounded

type Change = Callable[[Activations], Tensor]  # what to add to a site's output

BANDS = 4  # of noise levels, each of which may have its own offset
ALL = slice(None)


@dataclass(frozen=True)
class Map:
    """h' = h + E (g(z) - z). With x one of the site's activations and y = readᵀx + offset, g(z) - z is y itself
    or, for a two-layer map, mixᵀ max(y, 0).
    """

    subspace: Subspace
    source: Source
    read: Tensor  # [d, m]
    offset: Tensor  # [BANDS, m]
    mix: Tensor | None = None  # [m, k]
    free: Tensor | None = None  # [d, k]: where an adapter with a free B writes, in place of E

    @property
    def write(self) -> Tensor:
        return self.subspace.write if self.free is None else self.free

    def scaled(self, knobs: Tensor) -> Map:
        """With each coordinate's move multiplied by its knob."""
        return replace(self, free=self.write * knobs[: self.write.shape[1]])

    def times(self, factor: float) -> Map:
        """With its whole move multiplied by a positive factor. Unlike `scaled`, it still writes with E itself."""
        return replace(self, read=factor * self.read, offset=factor * self.offset)

    def rounded(self) -> Map:
        """As a file will hold it. Offsets, which cancel a large mean, are left alone."""
        bases = map_tensors(lambda x: rounded(x) if x.ndim > 1 else x.detach(), self)
        return replace(bases, offset=self.offset.detach())

    def rounded_about(self, mean: Tensor) -> Map:
        """The same, with offsets that make up for the rounding at the tokens' mean [1, d]."""
        return replace(self, offset=self.offset + mean @ (self.read - rounded(self.read))).rounded()


@dataclass(frozen=True, eq=False)
class Move:
    """One thing that can be done with a concept, such as removing it: a map per site, or a baseline's edit."""

    maps: dict[str, Map] = field(default_factory=dict)
    gain: float = 1.0  # what strength 1 stands for
    steers: dict[str, Steer] = field(default_factory=dict)  # by site
    weights: dict[str, Delta] = field(default_factory=dict)  # by the weight's name

    @property
    def sites(self) -> list[str]:
        return [*self.maps, *self.steers, *self.weights]

    @property
    def rank(self) -> int:
        return max((g.write.shape[1] for g in self.maps.values()), default=1)

    def on(self, device: torch.device) -> Move:
        """Its maps and steers, which are copied to each device only once."""
        if device not in (copies := _copies.setdefault(self, {})):
            copies[device] = moved(replace(self, weights={}), device)
        return copies[device]


_copies: WeakKeyDictionary[Move, dict[torch.device, Move]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Stack:
    """All of a site's maps as one read per kind of activation and one write.

    Every map reads the unedited activations, so their order does not matter.
    """

    reads: dict[Source, Tensor]  # each [d, m]
    offset: Tensor  # [BANDS, Σm]
    floor: Tensor | None  # [Σm]: 0 for the units of a two-layer map, and -inf for the others
    owner: Tensor  # [Σm]: each unit's place among the strengths
    write: Tensor  # [Σm, d]

    @classmethod
    def of(cls, maps: Sequence[tuple[int, Map]]) -> Self:
        """Each map comes with its place among the strengths."""
        reads: dict[Source, list[Tensor]] = {}
        offsets, floors, owners, writes = [], [], [], []
        for i, g in sorted(maps, key=lambda item: item[1].source):
            reads.setdefault(g.source, []).append(g.read)
            offsets.append(g.offset)
            floors.append(torch.full_like(g.offset[0], -torch.inf if g.mix is None else 0))
            owners.append(torch.full_like(g.offset[0], i, dtype=torch.long))
            writes.append(g.write.T if g.mix is None else g.mix @ g.write.T)
        return cls(
            {source: torch.cat(read, dim=1) for source, read in reads.items()},
            torch.cat(offsets, dim=1),
            torch.cat(floors) if any(g.mix is not None for _, g in maps) else None,
            torch.cat(owners),
            torch.cat(writes),
        )

    def apply(self, seen: Activations, offset: Tensor, strengths: Tensor, rows: slice = ALL) -> Tensor:
        """Σ strength · E (g(z) - z) on some rows, given each unit's offset and strength [rows, 1 or tokens, Σm]."""
        ys = [getattr(seen, source)[rows].float() @ read for source, read in self.reads.items()]
        y = (ys[0] if len(ys) == 1 else torch.cat(ys, dim=2)) + offset
        return ((y if self.floor is None else y.maximum(self.floor)) * strengths) @ self.write

    def change(self, seen: Activations, band: Tensor, strengths: Tensor) -> Tensor:
        """The same, given each row's band [rows] and strengths [rows, maps]."""
        return self.apply(seen, self.offset[band, None], strengths[:, None, self.owner])

    def __call__(self, seen: Activations, band: Tensor, strengths: Tensor) -> Tensor:
        return seen.output + self.change(seen, band, strengths).to(seen.output.dtype)


class Stacks:
    """Every site's stack. Offsets and strengths are looked up for all at once: on a GPU, launches are the cost."""

    def __init__(self, by_site: dict[str, Stack]) -> None:
        self.by_site, self.sizes = by_site, [len(stack.owner) for stack in by_site.values()]
        self.offset = torch.cat([stack.offset for stack in by_site.values()], dim=1)
        self.owner = torch.cat([stack.owner for stack in by_site.values()])

    def changes(self, band: Tensor, strengths: Tensor, rows: slice) -> dict[str, Change]:
        offsets, scales = (x[:, None].split(self.sizes, 2) for x in (self.offset[band], strengths[:, self.owner]))
        return {
            site: partial(stack.apply, offset=offset, strengths=scale, rows=rows)
            for (site, stack), offset, scale in zip(self.by_site.items(), offsets, scales, strict=True)
        }


def steered(steer: Steer, band: Tensor, strength: Tensor, seen: Activations) -> Tensor:
    """`strength` has a value per row. A row whose value is 0 keeps its bits."""
    strength = strength[:, None, None]
    return steer(seen.output.float(), band, strength).to(seen.output.dtype).where(strength != 0, seen.output)
