"""Applies edits token by token, each as far as its gate is open there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ccs_diffusion.concept import Edit
from ccs_diffusion.core.maps import Stack
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.steers import Steer
from ccs_diffusion.core.token_gate import ALONE, OPEN, RUNS, TokenGate, opened
from ccs_diffusion.core.trees import moved
from ccs_diffusion.language.decoder import Decoder
from ccs_diffusion.language.memory import Memory, keep, recalled, remembers, unpadded

# By model. A block inside another applies the edits of both.
_innermost: WeakKeyDictionary[Any, list[Edit]] = WeakKeyDictionary()


@dataclass
class _Pass:
    """One call of the model."""

    arguments: dict[str, Any]
    memory: Memory
    remembers: bool  # whether a gate reads earlier tokens too
    real: Tensor | None = None  # the tokens that are not padding
    moved: Tensor | None = None  # the sum of the earlier sites' moves


class _Site:
    """All the edits of one site, on its device."""

    def __init__(self, site: str, edits: Sequence[Edit], width: int, device: torch.device) -> None:
        always = TokenGate({site: torch.zeros(width)}, {site: 2 * OPEN})
        gates = [gate if e.gate and isinstance(gate := e.concept.gate, TokenGate) else always for e in edits]
        self.w = moved(torch.stack([gate.directions[site] for gate in gates]), device)
        self.b = moved(torch.tensor([gate.offsets[site] for gate in gates]), device)
        self.key = (site, *(gate.offsets[site] for gate in gates))  # other gates' scores in a cache are of no use
        self.runs, self.alone = moved(RUNS, device), moved(ALONE, device)
        maps = [(i, g) for i, e in enumerate(edits) for g in e.maps(device).get(site, ())]
        self.stack, self.band = Stack.of(maps) if maps else None, torch.zeros(1, dtype=torch.long, device=device)
        self.steers: list[tuple[int, Steer, Tensor]] = [
            (i, *own) for i, e in enumerate(edits) if (own := e.steers(device).get(site))
        ]

    def __call__(self, given: Tensor, editable: Tensor, current: _Pass) -> Tensor:
        """The gates read h less the earlier sites' moves, or one concept's edit would shut another's gate."""
        h = given.float()
        unedited = h if current.moved is None else h - current.moved.to(h.device)
        scores = current.memory.extended(self.key, F.linear(unedited, self.w, self.b).where(editable, 0))
        gates = opened(scores, h.shape[1], self.runs if current.remembers else self.alone)  # [rows, tokens, edits]
        edited = h
        if self.stack:
            edited = h + self.stack.apply(Activations(h, h, h), self.stack.offset[0], gates[..., self.stack.owner])
        for i, steer, strength in self.steers:
            edited = steer(edited, self.band, strength * gates[..., i, None])
        edited = edited.to(given.dtype).where(editable, given)
        current.moved = edited - unedited
        return edited


@contextmanager
def editing(decoder: Decoder, edits: Sequence[Edit]) -> Iterator[None]:
    decoder.identity.check([e.concept for e in edits])
    if timed := next((e for e in edits if e.window or e.timesteps), None):
        raise ValueError(
            f"A language model has no noise levels. Leave the window out of {timed.concept.name!r}'s edit."
        )
    outer = _innermost.get(decoder.module, [])
    edits = sorted((e for e in (*outer, *edits) if not e.idle), key=lambda e: e.order)
    built = cache(partial(_Site, edits=edits))
    sites = [site for site in decoder.sites if any(e.acts_at(site) for e in edits)]
    passes: dict[int, _Pass] = {}  # by thread

    def begin(_: Any, __: Any, arguments: dict[str, Any]) -> None:
        if _innermost[decoder.module] is edits:
            passes[get_ident()] = _Pass(arguments, recalled(arguments), remembers(decoder.module, arguments))

    def hook(site: str, h: Tensor) -> Tensor:
        if _innermost[decoder.module] is not edits:
            return h
        current = passes[get_ident()]
        if current.real is None:
            current.real = unpadded(current.arguments, h.shape[1])
        editable = decoder.ordinary(site, h) & current.real.to(h.device)
        return built(site, width=h.shape[2], device=h.device)(h, editable[..., None], current)

    def end(_: Any, __: Any, output: Any) -> None:
        if _innermost[decoder.module] is edits:
            keep(passes.pop(get_ident()).memory, output)

    _ = decoder.limits  # measured with no edit on
    try:
        _innermost[decoder.module] = edits
        with (
            decoder.body.register_forward_pre_hook(begin, with_kwargs=True),
            decoder.body.register_forward_hook(end),
            decoder.hooked({site: partial(hook, site) for site in sites}),
        ):
            yield
    finally:
        _innermost[decoder.module] = outer
