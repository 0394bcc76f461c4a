"""Applies edits token by token, each as far as its gate is open there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from ccs_diffusion.concept import Edit
from ccs_diffusion.core.maps import Stack
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.steers import Steer
from ccs_diffusion.core.token_gate import TokenGate
from ccs_diffusion.core.trees import moved
from ccs_diffusion.language.decoder import Decoder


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
    edits = sorted((e for e in edits if not e.idle), key=lambda e: e.order)
    built = cache(lambda site, width, device: _Site(site, edits, width, device))
    sites = [site for site in decoder.sites if any(e.acts_at(site) for e in edits)]
    carried: dict[int, Tensor] = {}  # the sum of the moves that the stream carries on from each site

    def tap(i: int, seen: Activations) -> Tensor:
        h = seen.output
        earlier = carried[i - 1].to(h.device) if i else 0.0
        edited = built(sites[i], h.shape[2], h.device)(seen, earlier)
        carried[i] = (edited - h).float() + earlier
        return edited

    with decoder.tapped(None, {site: partial(tap, i) for i, site in enumerate(sites)}):
        yield
