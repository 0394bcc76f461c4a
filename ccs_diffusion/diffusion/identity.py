"""Which model a concept was fitted on, and whether it suits another."""

import contextlib
import json
import re
import warnings
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ccs_diffusion.concept import Concept, Model
from ccs_diffusion.diffusion.denoiser import attentions
from ccs_diffusion.diffusion.families import Family
from ccs_diffusion.storage import checksum

# Settings that give activations another meaning even where the sites' names and widths agree.
SHAPE = (
    "out_channels",
    "joint_attention_dim",
    "cap_feat_dim",
    "cross_attention_dim",
    "caption_channels",
    "projection_class_embeddings_input_dim",
)
SAMPLED = 48  # weight matrices per component

_passed: WeakKeyDictionary[Any, WeakKeyDictionary[Concept, Any]] = WeakKeyDictionary()  # by denoiser


def architecture(pipe: Any, family: Family) -> dict[str, Any]:
    denoiser = getattr(pipe, family.denoiser)
    shape = {key: denoiser.config[key] for key in SHAPE if denoiser.config.get(key) is not None}
    sites = {site: f"{a.heads} heads, width {a.inner_dim}" for site, a in attentions(denoiser, family).items()}
    return json.loads(json.dumps({"family": family.name} | shape | sites))


def _components(family: Family) -> list[str]:
    return [family.denoiser, *(name.replace("tokenizer", "text_encoder") for name in family.tokenizers)]


def _matrices(pipe: Any, family: Family) -> Iterator[dict[str, Tensor]]:
    """The weight matrices of the denoiser and of each text encoder, by name. What fusing, LoRAs and IP-Adapters
    add is skipped.
    """
    for component in _components(family):
        if (module := getattr(pipe, component)) is not None:
            yield {
                f"{component}.{re.sub(r'_orig_mod\.|base_layer\.', '', name)}": p
                for name, p in module.named_parameters()
                if p.ndim > 1 and not re.search(r"to_(added_)?q?kv\.|lora_|\.processor\.|encoder_hid_proj", name)
            }


def _corners(matrices: list[Tensor]) -> Tensor:
    """Four numbers of each matrix, or NaN where offloading or quantising hides them."""
    rows = [p.detach()[-1].flatten()[:4] for p in matrices]
    return torch.stack(
        [
            row.cpu().float()
            if len(row) == 4 and row.is_floating_point() and not row.is_meta
            else torch.full((4,), torch.nan)
            for row in rows
        ]
    )


def _precision(pipe: Any, family: Family) -> float:
    return torch.finfo(getattr(pipe, family.denoiser).dtype).eps


def identify(pipe: Any, family: Family) -> Model:
    sampled: dict[str, Tensor] = {}
    for matrices in _matrices(pipe, family):
        names = list(matrices)
        sampled |= {names[i]: matrices[names[i]] for i in torch.linspace(0, len(names) - 1, SAMPLED).long()}
    name = pipe.name_or_path or type(pipe).__name__
    return Model(
        str(name), architecture(pipe, family), list(sampled), _corners(list(sampled.values())), _precision(pipe, family)
    )


def fingerprint(pipe: Any, family: Family) -> dict[str, Any]:
    """A few numbers of every weight, those of a loaded LoRA too, and the scheduler's settings."""
    modules = {name: m for name, m in sorted(pipe.components.items()) if isinstance(m, torch.nn.Module)}
    weights = _corners([p for m in modules.values() for p in m.parameters() if p.ndim > 1])
    layers = (m for module in modules.values() for m in module.modules() if hasattr(m, "lora_A"))
    loras = [(m.scaling, m.active_adapters, m.disable_adapters) for m in layers]
    scheduler = sorted((key, repr(x)) for key, x in pipe.scheduler.config.items() if not key.startswith("_"))
    return {
        "parts": list(modules),
        "dtype": str(getattr(pipe, family.denoiser).dtype),
        "scheduler": type(pipe.scheduler).__name__,
        "checksum": checksum([weights, loras, scheduler]),
    }


def _stamp(parts: list[int], weights: Sequence[weakref.ref[Tensor]]) -> list[Any]:
    """Differs once a weight is replaced, moved or written to."""
    alive = [p for ref in weights if (p := ref()) is not None]
    return [parts, [(p.data_ptr(), p.is_inference() or p._version) for p in alive]]


def check(concepts: list[Concept], pipe: Any, family: Family) -> None:
    """Refuse a concept from another architecture, and warn of one from other weights.

    A concept that passed is not checked again until one of the weights that it was compared with changes.
    """
    passed = _passed.setdefault(getattr(pipe, family.denoiser), WeakKeyDictionary())
    parts = [id(getattr(pipe, name)) for name in _components(family)]
    if not (concepts := [c for c in concepts if c not in passed or passed[c][1] != _stamp(parts, passed[c][0])]):
        return
    here, name = architecture(pipe, family), pipe.name_or_path or type(pipe).__name__
    matrices = {key: p for component in _matrices(pipe, family) for key, p in component.items()}
    loaded = {key.split(".")[0] for key in matrices}
    corners = cache(lambda names: _corners([matrices[key] for key in names]))  # concepts mostly share their model
    for concept in concepts:
        model = concept.model
        for key in model.architecture | here:
            if model.architecture.get(key) != here.get(key):
                raise ValueError(
                    f"{concept.label} was fitted on {model.name}, another architecture than {name}: {key} is "
                    f"{model.architecture.get(key, 'absent')} there and {here.get(key, 'absent')} here. "
                    f"Load {model.name}, or fit the concept again on this model."
                )
        known = [i for i, key in enumerate(model.matrices) if key.split(".")[0] in loaded]
        same = all(model.matrices[i] in matrices for i in known)
        if same:  # up to the rounding of the coarser of the two types that the weights were loaded in
            then, now = model.corners[known], corners(tuple(model.matrices[i] for i in known))
            same = not ((then - now).abs() > max(model.precision, _precision(pipe, family)) * then.abs() + 1e-7).any()
        if same:
            weights = [weakref.ref(matrices[model.matrices[i]]) for i in known]
            passed[concept] = weights, _stamp(parts, weights)
        else:
            warnings.warn(
                f"{concept.label} was fitted on another checkpoint ({model.name}) than this pipeline's ({name}): the "
                "weights differ. The edit is applied, but check its pictures, or fit the concept again here.",
                skip_file_prefixes=(str(Path(__file__).parent), contextlib.__file__),
            )
