"""What tells one pipeline from another."""

import json
from functools import partial
from typing import Any

import torch

from ccs_diffusion.diffusion.denoiser import attentions
from ccs_diffusion.diffusion.families import Family
from ccs_diffusion.fitting.identity import Identity, corners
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


def _architecture(denoiser: Any, family: Family) -> dict[str, Any]:
    shape = {key: denoiser.config[key] for key in SHAPE if denoiser.config.get(key) is not None}
    sites = {site: f"{a.heads} heads, width {a.inner_dim}" for site, a in attentions(denoiser, family).items()}
    return json.loads(json.dumps({"family": family.name} | shape | sites))


def identity(pipe: Any, family: Family) -> Identity:
    names = [family.denoiser, *(name.replace("tokenizer", "text_encoder") for name in family.tokenizers)]
    components = {name: module for name in names if (module := getattr(pipe, name)) is not None}
    denoiser, name = components[family.denoiser], str(pipe.name_or_path or type(pipe).__name__)
    return Identity(name, denoiser, components, partial(_architecture, denoiser, family))


def fingerprint(pipe: Any, family: Family) -> dict[str, Any]:
    """A few numbers of every weight, those of a loaded LoRA too, and the scheduler's settings."""
    modules = {name: m for name, m in sorted(pipe.components.items()) if isinstance(m, torch.nn.Module)}
    weights = corners([p for m in modules.values() for p in m.parameters() if p.ndim > 1])
    layers = (m for module in modules.values() for m in module.modules() if hasattr(m, "lora_A"))
    loras = [(m.scaling, m.active_adapters, m.disable_adapters) for m in layers]
    scheduler = sorted((key, repr(x)) for key, x in pipe.scheduler.config.items() if not key.startswith("_"))
    return {
        "parts": list(modules),
        "dtype": str(getattr(pipe, family.denoiser).dtype),
        "scheduler": type(pipe.scheduler).__name__,
        "checksum": checksum([weights, loras, scheduler]),
    }
