"""An affine edit as a LoRA that stock diffusers loads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion import storage
from ccs_diffusion.captions import Planner
from ccs_diffusion.concept import Edit
from ccs_diffusion.core.maps import BANDS, Map, Move
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.tokens import Packed, joined, unpacked
from ccs_diffusion.core.ungated import fit_ungated
from ccs_diffusion.diffusion.calls import INPUT, POOLED, TEXT
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.diffusion.denoiser import Denoiser
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.diffusion.processors import has_projection
from ccs_diffusion.fitting.calibration import best_gain, change, difference, explained
from ccs_diffusion.fitting.capture import Pass
from ccs_diffusion.fitting.sampling import Sample
from ccs_diffusion.templates import mentions

NEUTRAL, CHECKED, EMPTY = 160, 16, 16  # captions that must stay, those held out, and copies of the empty one
TOKENS = 32  # of each of their rows
STAY, STAY_EMPTY = 4.0, 1.0  # their weights, where either side of the pairs has 1


@dataclass(frozen=True)
class Exported:
    """A LoRA has no gate and acts on all rows and levels. These are measured on captions that its fit left out."""

    explained: float  # the share of the pairs' difference in the denoiser's prediction that the LoRA undoes
    explained_by_edit: float  # the same for the edit that it stands for
    drift: float  # its change to neutral captions' predictions, as a share of the concept's own RMS difference

    def __str__(self) -> str:
        return (
            f"The LoRA explains {self.explained:.1%} of the held-out difference, "
            f"and the edit {self.explained_by_edit:.1%}.\n"
            f"It has no gate, and moves neutral captions {self.drift:.1%} as far as the concept does."
        )


def require_exportable(edit: Edit) -> None:
    if not edit.concept.moves["remove"].maps:
        raise ValueError(
            f"{edit.concept.label} is a baseline's, and only an edit inside a subspace is exported. Fit it with the "
            "default method, 'ot' or 'adapter'."
        )
    if edit.action != "remove":
        raise ValueError(
            f"`{edit.action}()` puts a concept in through a two-layer map, which no LoRA can hold. Export its "
            "`remove()`, which is affine, and name what should appear in the prompt."
        )
    if edit.window or edit.timesteps:
        raise ValueError("A LoRA acts at every noise level. Export the edit without `window` or `timesteps`.")
    if edit.idle:
        raise ValueError("An edit of strength 0 gives a LoRA that does nothing. Export it with a strength such as 1.")


def _neutral_tokens(capture: Capture, captions: Sequence[str]) -> dict[str, list[Packed]]:
    tokens: dict[str, list[Packed]] = {site: [] for site in capture.denoiser.sites}

    def observe(site: str, seen: Activations, current: Pass) -> None:
        tokens[site].append(Packed.of(capture.sample(site, seen, current, TOKENS).heads.float().flatten(0, 1)))

    for _ in capture.run(captions, observe):
        pass
    return tokens


def _twin_site(denoiser: Denoiser, site: str) -> str | None:
    """The other stream's site, where one layer serves both streams."""
    name = site.removesuffix(TEXT)
    if site in (POOLED, INPUT) or not denoiser.family.stream or getattr(denoiser.attentions[name], "add_q_proj", None):
        return None
    return next((other for other in (name, name + TEXT) if other != site and other in denoiser.sites), None)


def _ungated(
    denoiser: Denoiser, own: Mapping[str, Map], sample: Sample, stay: Sequence[tuple[float, dict[str, list[Packed]]]]
) -> dict[str, Map]:
    """One map for each layer. Where a layer serves both streams, the two sites get the same map."""
    maps = dict[str, Map]()
    for site in own:
        if site in maps:
            continue
        together = [site, *filter(None, [_twin_site(denoiser, site)])]
        acting = {s: own[s] for s in together if s in own}
        groups: list[tuple[float, Tensor, Tensor | None]] = []
        for s in together:
            t = unpacked(sample.fitted[s], "cpu")
            present = {"heads": t.heads + t.delta_heads, "output": t.output + t.delta}
            moves = [
                present[g.source] @ g.read + g.offset[t.band] if other == s else 0 * g.offset[t.band]
                for other, g in acting.items()
            ]
            groups += [(1.0, present["heads"], torch.cat(moves, dim=1)), (1.0, t.heads, None)]
            groups += [(weight, joined(tokens[s], "cpu"), None) for weight, tokens in stay]
        read, offset = fit_ungated(groups)
        write = torch.cat([g.write for g in acting.values()], dim=1)
        maps |= dict.fromkeys(together, Map(own[site].subspace, "heads", read, offset.expand(BANDS, -1), free=write))
    return maps


def _weight(denoiser: Denoiser, layer: str) -> Tensor:
    weight = getattr(denoiser.module, "_orig_mod", denoiser.module).get_submodule(layer).weight
    if weight.is_meta or weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"Exporting reads {layer}, which is offloaded or quantised. Load the model plainly.")
    return weight.detach().float().cpu()


def _lora(denoiser: Denoiser, site: str, g: Map) -> tuple[str, Tensor, Tensor]:
    """A layer, and the A and B whose B (A x + offset) on that layer is the map's move."""
    name, V, U = site.removesuffix(TEXT), g.read.T, g.write
    if (attention := denoiser.attentions.get(name)) and has_projection(attention):
        return (
            f"{name}.to_add_out" if site.endswith(TEXT) and not _twin_site(denoiser, site) else f"{name}.to_out.0",
            V,
            U,
        )
    if hasattr(attention, "to_out"):  # the site reads what the layer gives
        return f"{name}.to_out", V @ _weight(denoiser, f"{name}.to_out"), U
    # The site is the first part of what a layer takes.
    arguments = {POOLED: denoiser.family.pooled_layer, INPUT: "context_embedder"}
    layer = arguments.get(site, f"{name.rpartition('.')[0]}.proj_out")
    W = _weight(denoiser, layer)
    return layer, torch.nn.functional.pad(V, (0, W.shape[1] - len(U))), W[:, : len(U)] @ U


def convert(probe: Probe, edit: Edit) -> tuple[dict[str, Map], Exported]:
    concept, denoiser = edit.concept, probe.denoiser
    capture, planner = Capture(probe, concept.settings["seed"] + 1), Planner(probe.tokens, concept.settings["seed"])
    sample = Sample(capture, list(zip(concept.captions["with"], concept.captions["without"], strict=True)))
    unwanted = {*concept.checks.left_out, *concept.captions["with"]}
    generic = [
        x for x in chain(*planner.generic(None)) if x not in unwanted and not mentions(x, concept.settings["names"])
    ]
    generic = [generic[i] for i in torch.randperm(len(generic), generator=capture.generator)]
    neutral = concept.captions["keep"] + generic[CHECKED : CHECKED + NEUTRAL]
    stay = [(STAY, _neutral_tokens(capture, neutral)), (STAY_EMPTY, _neutral_tokens(capture, [""] * EMPTY))]
    [move] = edit.moves
    own = {site: g.scaled(edit.knobs(move)) for site, g in move.maps.items() if edit.acts_at(site)}
    # Where the text stream is ragged, a norm comes before its first layer, and no LoRA can hold the edit there.
    if not (held := {site: g for site, g in own.items() if site != INPUT or not probe.family.ragged}):
        raise ValueError(f"No LoRA of {probe.family.name} can act at {INPUT!r}. Export the edit with other `blocks`.")
    whole = change(denoiser, Move(own), sample.trials)
    if len(held) < len(own):  # the other sites make up for it
        gain = best_gain(change(denoiser, Move(held), sample.trials), whole)
        held = {site: g.times(gain) for site, g in held.items()}
    maps = _ungated(denoiser, held, sample, stay)

    wanted = difference(sample.trials)
    drifts = [
        denoiser.predict(current.call, denoiser.taps(current.call, Move(maps))) - clean
        for current, clean in capture.run(generic[:CHECKED])
    ]
    by_lora, by_edit = (explained(x, wanted) for x in (change(denoiser, Move(maps), sample.trials), whole))
    drift = (torch.cat(drifts).square().mean() / wanted.square().mean()).sqrt().nan_to_num(0, 0, 0)
    return maps, Exported(by_lora, by_edit, float(drift))


def export(probe: Probe, edit: Edit, path: str | PathLike[str]) -> Exported:
    if not hasattr(probe.pipe, "load_lora_weights"):
        raise ValueError(
            f"diffusers cannot load a LoRA into {type(probe.pipe).__name__}. Use the concept file with CCSPipeline, or "
            "fit the concept on a model of another family."
        )
    maps, measured = convert(probe, edit)
    tensors: dict[str, Any] = {}
    for site, g in maps.items():
        layer, A, B = _lora(probe.denoiser, site, g)
        parts = {"lora_A.weight": A, "lora_B.weight": B, "lora_B.bias": B @ g.offset[0]}
        tensors |= {f"{probe.family.denoiser}.{layer}.{key}": x.contiguous().clone() for key, x in parts.items()}
    storage.write_tensors(
        path, tensors, {"format": "pt", "ccs_diffusion": json.dumps(edit.describe() | vars(measured))}
    )
    return measured
