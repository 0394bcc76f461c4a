"""The lean: the constant move that favours a pair's first text most, for what it changes in other texts.

With g the gradient of log p(with) - log p(without) at a site, and F the background's Fisher information, it is
along F⁻¹g: Amari's natural gradient.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ccs_diffusion.core.background import Whitening, WhiteningFitter
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.weights import constant
from ccs_diffusion.language.decoder import Decoder
from ccs_diffusion.language.texts import shipped
from ccs_diffusion.language.tokens import Tokens, by_length, encode, shared
from ccs_diffusion.templates import Pair

BUDGET = 0.11  # nats a token: what the lean would cost the background with every gate open, if all sites added up
TOKENS = 256  # of a batch, which keeps its activations for the way back
FEWEST, MOST = 128, 256  # passages that F comes from. With few it is too small, and the lean too large
SHORT, LONG = 8, 32  # tokens: the least that such a passage has, and the most that count of any text
OPENING = "Here is a text. "  # for a pair that differs at once, as no edit reaches what the first token predicts
SHRINKAGE = 0.15  # beyond that of any covariance


def _backward(decoder: Decoder, call: Tokens) -> dict[str, Tensor]:
    """By site, the gradient of the call's log-likelihood at each usable token [n, d]."""
    nudges, usable = dict[str, Tensor](), dict[str, Tensor]()

    def nudge(site: str, seen: Activations) -> Tensor:
        h = seen.output
        nudges[site], usable[site] = torch.zeros_like(h, requires_grad=True), decoder.usable(site, h, call)
        return h + nudges[site]

    taps = {site: partial(nudge, site) for site in decoder.sites}
    with torch.enable_grad(), constant(decoder.module), decoder.checkpointed(), decoder.tapped(call, taps):
        found = torch.autograd.grad(-decoder.surprise(call).sum(), list(nudges.values()))
    if not all(g.isfinite().all() for g in found):
        raise ValueError("The model's gradients are not finite. Load it in float32 or bfloat16.")
    return {site: g[usable[site]].float() for site, g in zip(nudges, found, strict=True)}


def _gradients(decoder: Decoder, rows: Sequence[list[int]], starts: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
    """The same, batch by batch. A row's likelihood counts from its start on."""
    for part in by_length(rows, TOKENS):
        call = Tokens.of([rows[i] for i in part], decoder.module.device, [starts[i] for i in part])
        yield from _backward(decoder, call).items()


def fisher(decoder: Decoder, background: Sequence[str]) -> dict[str, Whitening]:
    """F by site: the covariance of the gradient over the background's tokens."""
    own, spare = (
        [encode(decoder.tokenizer, x)[:LONG] for x in texts] for texts in (background[:MOST], shipped("background"))
    )
    rows = [row for row in own if len(row) >= SHORT]
    rows += spare[: max(FEWEST - len(rows), 0)]
    fitters = {site: WhiteningFitter() for site in decoder.sites}
    for site, g in _gradients(decoder, rows, [1] * len(rows)):
        fitters[site].update(g)
    return {site: fitter.result().shrunk(SHRINKAGE) for site, fitter in fitters.items()}


def _encoded(decoder: Decoder, pair: Pair) -> tuple[list[int], list[int], int]:
    """Both texts, and where they part."""
    opening = OPENING * (shared(*(encode(decoder.tokenizer, text) for text in pair)) < 2)
    present, absent = (encode(decoder.tokenizer, opening + text) for text in pair)
    end = min((start := shared(present, absent)) + LONG, decoder.context)
    return present[:end], absent[:end], start


def leans(decoder: Decoder, pairs: Sequence[Pair], F: Mapping[str, Whitening]) -> dict[str, Tensor]:
    """By site, v [1, d] along F⁻¹g, with (n / 2) Σ vᵀFv over the n sites at the budget."""
    present, absent, starts = zip(*(_encoded(decoder, pair) for pair in pairs), strict=True)
    g = {site: torch.zeros_like(x.mean) for site, x in F.items()}
    for sign, rows in ((1, present), (-1, absent)):
        for site, each in _gradients(decoder, rows, starts):
            g[site] += sign * each.sum(0).cpu()
    v = {site: torch.cholesky_solve(g[site].T, F[site].root).T for site in F}
    cost = len(F) / 2 * sum(float((v[site] * g[site]).sum()) for site in F)
    return {site: x * (BUDGET / cost) ** 0.5 if cost else x for site, x in v.items()}
