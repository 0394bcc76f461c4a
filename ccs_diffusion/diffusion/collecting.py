"""What the closed-form baselines are fitted on, taken as their papers take it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion.baselines.closed import Means
from ccs_diffusion.baselines.uce import Uce
from ccs_diffusion.core.maps import BANDS, Move
from ccs_diffusion.core.sites import Activations, on_rows
from ccs_diffusion.core.steers import Delta, Steer
from ccs_diffusion.diffusion.calls import INPUT, Call
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.fitting.alignment import twin_tokens
from ccs_diffusion.templates import Pair

BEFORE_TEXT = ("caption_projection", "caption_norm", "txt_norm", "cap_embedder.0")  # layers between text and UCE's
TEXT_LAYERS = ("attn2.to_k", "attn2.to_v"), ("context_embedder", "txt_in", "cap_embedder.1")  # cross and joint


def generated_means(probe: Probe, seed: int, captions: Sequence[str], steers: Mapping[str, Steer]) -> dict[str, Means]:
    """From a whole generation of each caption. Caption i always has the same noise."""
    denoiser, bands = probe.denoiser, []
    means: dict[str, list[Tensor]] = {site: [] for site in denoiser.sites if site != INPUT}  # a [rows, d] per step

    def handle(pictures: int, call: Call, run: Callable[[Call], Any]) -> Any:
        rows = call.prompted(pictures)
        edits = denoiser.taps(call.rows(rows), Move(steers=dict(steers)))
        bands.append(denoiser.schedule.band(call.time[:1]))

        def tap(site: str, seen: Activations) -> Tensor:
            means[site].append(seen.output[rows].float().mean(1))
            return on_rows(edits[site], rows, seen) if site in edits else seen.output

        with denoiser.tapped(call, {site: partial(tap, site) for site in means}) as tapped:
            return run(tapped)

    whole: dict[str, list[Tensor]] = {site: [] for site in means}
    for part in batched(enumerate(captions), probe.batch):
        bands.clear()
        with denoiser.intercepted(partial(handle, len(part)), lambda call, run: run(call)):
            probe.generate([text for _, text in part], [seed + i for i, _ in part])
        band = torch.cat(bands).cpu()
        steps = torch.cat([band == torch.arange(BANDS)[:, None], torch.ones(1, len(band))])  # each band's, then all
        steps = steps.where(steps.any(1, keepdim=True), 1)
        for site, values in means.items():
            whole[site].append(
                torch.einsum("bs,srd->brd", steps / steps.sum(1, keepdim=True), torch.stack(values).cpu())
            )
            values.clear()
    return {site: Means((x := torch.cat(parts, dim=1))[-1], x[:-1].mean(1)) for site, parts in whole.items()}


def _text(probe: Probe, call: Call) -> list[Tensor]:
    """Each row's tokens as the layers that UCE edits take them."""
    layers = dict(getattr(probe.denoiser.module, "_orig_mod", probe.denoiser.module).named_modules())
    rows = list(call.arguments[probe.family.text])
    for name in BEFORE_TEXT:
        rows = list(map(layers[name], rows)) if name in layers else rows
    return rows


def fit_uce(probe: Probe, pairs: Sequence[Pair], neutral: Sequence[str]) -> dict[str, Delta]:
    """Each token of a caption with the concept is guided to its twin. Those of the other captions stay."""
    family, own, text, pooled = probe.family, probe.denoiser.weights.own, Uce(), Uce()
    captions, done = list(chain(*pairs)), 0
    for call in probe.calls([*captions, *neutral]):
        rows, vectors = (
            _text(probe, call),
            call.arguments[family.pooled[0]] if family.stream and family.pooled else None,
        )
        for i, c in enumerate(rows):
            guided = done + i < len(captions) and i % 2 == 0
            guides = None
            if guided:
                ids = (
                    call.ids[i : i + 2]
                    if call.ids
                    else [probe.tokens(x)[0][0] for x in captions[done + i : done + i + 2]]
                )
                ids = [(row + [-1] * len(x))[: len(x)] for row, x in zip(ids, rows[i : i + 2], strict=True)]
                guides = rows[i + 1][twin_tokens(ids, 2, max(map(len, ids)), bool(family.stream))[0, : len(c)]]
            text.update(c, guides)
            if vectors is not None:
                pooled.update(vectors[i : i + 1], vectors[i + 1 : i + 2] if guided else None)
        done += len(call)
    layers = tuple(f"{name}.weight" for name in TEXT_LAYERS[bool(family.stream)])
    deltas = text.result({name: W for name, W in own.items() if name.endswith(layers)})
    name = f"{family.pooled_layer}.weight"
    return deltas if vectors is None else deltas | pooled.result({name: own[name]})
