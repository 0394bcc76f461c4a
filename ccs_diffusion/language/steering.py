"""Applies edits token by token, each as far as its gate is open there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ccs_diffusion.concept import Edit
from ccs_diffusion.core.maps import Stack
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.steers import Steer
from ccs_diffusion.core.token_gate import TokenGate
from ccs_diffusion.core.trees import moved
from ccs_diffusion.language.decoder import Decoder

# By model. A block inside another applies the edits of both.
_innermost: WeakKeyDictionary[Any, list[Edit]] = WeakKeyDictionary()


class _Site:
    """All the edits of one site, on its device."""

    def __init__(self, site: str, edits: Sequence[Edit], width: int, device: torch.device) -> None:
        always = TokenGate({site: torch.zeros(width)}, {site: 1.0})
        gates = [gate if e.gate and isinstance(gate := e.concept.gate, TokenGate) else always for e in edits]
        self.w = moved(torch.stack([gate.directions[site] for gate in gates], dim=1), device)
        self.b = moved(torch.tensor([gate.offsets[site] for gate in gates]), device)
        maps = [(i, g) for i, e in enumerate(edits) for g in e.maps(device).get(site, ())]
        self.stack, self.band = Stack.of(maps) if maps else None, torch.zeros(1, dtype=torch.long, device=device)
        self.steers: list[tuple[int, Steer, Tensor]] = [
            (i, *own) for i, e in enumerate(edits) if (own := e.steers(device).get(site))
        ]

    def __call__(self, seen: Activations, earlier: Tensor | float) -> Tensor:
        """The gates read h less the `earlier` sites' moves, or one concept's edit would shut another's gate."""
        h = seen.output.float()
        opened = ((h - earlier) @ self.w + self.b).clamp(0, 1)  # [rows, tokens, edits]
        if self.stack:
            h = h + self.stack.apply(seen, self.stack.offset[0], opened[..., self.stack.owner])
        for i, steer, strength in self.steers:
            h = steer(h, self.band, strength * opened[..., i, None])
        return h.to(seen.output.dtype)


@contextmanager
def editing(decoder: Decoder, edits: Sequence[Edit]) -> Iterator[None]:
    decoder.identity.check([e.concept for e in edits])
    if timed := next((e for e in edits if e.window or e.timesteps), None):
        raise ValueError(
            f"A language model has no noise levels. Leave the window out of {timed.concept.name!r}'s edit."
        )
    outer = _innermost.get(decoder.module, [])
    edits = sorted((e for e in (*outer, *edits) if not e.idle), key=lambda e: e.order)
    built = cache(lambda site, width, device: _Site(site, edits, width, device))
    sites = [site for site in decoder.sites if any(e.acts_at(site) for e in edits)]
    carried: dict[int, Tensor] = {}  # by thread: the sum of the moves so far in its pass

    def hook(site: str, h: Tensor) -> Tensor:
        if _innermost[decoder.module] is not edits:
            return h
        earlier = 0.0 if site == sites[0] else carried.pop(get_ident()).to(h.device)
        edited = built(site, h.shape[2], h.device)(Activations(h, h, h), earlier)
        edited = edited.where(decoder.ordinary(site, h)[..., None], h)
        if site != sites[-1]:
            carried[get_ident()] = (edited - h).float() + earlier
        return edited

    _ = decoder.limits  # measured with no edit on
    try:
        _innermost[decoder.module] = edits
        with decoder.hooked({site: partial(hook, site) for site in sites}):
            yield
    finally:
        _innermost[decoder.module] = outer
