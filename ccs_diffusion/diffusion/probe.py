"""Borrows the stock call's two ends: from captions to the denoiser's arguments, and from latents to pictures."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import diffusers
import torch
from torch import Tensor

from ccs_diffusion.diffusion.calls import Call
from ccs_diffusion.diffusion.denoiser import Denoiser
from ccs_diffusion.diffusion.families import Family

# Arguments of the stock call that say what to draw or what to do with it, which a fit decides for itself.
IGNORED = (
    "prompt", "negative_prompt", "negative_pooled", "pooled_prompt", "callback", "num_images", "generator", "latents",
    "image", "output_type", "return_dict", "true_cfg", "caption_upsample", "skip_",
)  # fmt: skip
VALUES = 65_536  # of the latents in a batch: 4 rows of Stable Diffusion at 512 px
MOST_ROWS, ACCELERATOR_ROWS = 32, 8  # with fewer, a GPU waits for the host's work at each site
ENCODED = 16  # the fewest captions that are encoded at once


class _Recorded(Exception):
    """Stops the stock call at the denoiser's door."""


def _plain(pipe: Any, family: Family) -> Any:
    """A quiet text-to-image pipeline on the same models, whichever of its family's classes `pipe` is."""
    cls = getattr(diffusers, family.plain)
    if isinstance(pipe, cls):
        plain = copy.copy(pipe)
        plain.__class__ = cls
    else:
        known = dict(pipe.config) | pipe.components
        plain = cls(**{key: known[key] for key in inspect.signature(cls).parameters if key in known})
    # Its pictures are only ever a loss's input, and both of these would cut the gradient.
    vars(plain).update(safety_checker=None, watermark=None, _all_hooks=[], _progress_bar_config={"disable": True})
    return plain


class Probe:
    """The stock call prepares every argument, so text encoding, masks and sizes are those of generation."""

    def __init__(self, pipe: Any, family: Family, generation: Mapping[str, Any]) -> None:
        self.pipe, self.family, self.denoiser = pipe, family, Denoiser(pipe, family)
        self.plain = _plain(pipe, family)
        self.parameters = inspect.signature(self.plain.__call__).parameters
        self.tokenizers = {name: t for name in family.tokenizers if (t := getattr(pipe, name)) is not None}
        if not self.tokenizers:
            raise ValueError("A fit reads captions, but this pipeline has no tokenizer. Load its text encoder too.")

        self.generation = {k: v for k, v in generation.items() if k in self.parameters and not k.startswith(IGNORED)}
        self.guided = {
            k: generation[k] for k in ("guidance_scale", "true_cfg_scale", "negative_prompt") if k in generation
        }
        config, adapted = self.denoiser.module.config, [key for key in generation if key.startswith("ip_adapter")]
        loaded = hasattr(getattr(self.denoiser.module, "encoder_hid_proj", None), "image_projection_layers")
        if "ip_adapter_image" in self.parameters and loaded and not adapted:
            raise ValueError("An IP-Adapter is loaded, so the fit needs its picture. Put it in `generation`.")
        # Guidance only doubles the work, unless it is an input of the model or given embeddings are laid out for it.
        if not config.get(family.embedded) and "ip_adapter_image_embeds" not in generation:
            self.generation.pop("guidance_scale", None)
            self.unguided = {"guidance_scale": None if family.ragged and family.embedded else 0.0}
        else:
            self.unguided = {}
        if "true_cfg_scale" in self.parameters:
            self.unguided["true_cfg_scale"] = 1.0
        self.first = self.record(["a picture"])
        device = self.first.device
        fewest = 2 if device.type == "cpu" else ACCELERATOR_ROWS
        self.batch = min(max(VALUES // self.first.latents.numel() // 2 * 2, fewest), MOST_ROWS)

    def tokens(self, caption: str) -> list[tuple[list[int], int]]:
        """For each tokenizer, the caption's tokens and how many of them the model reads."""
        limits = {name: getattr(t, "tokenizer", t).model_max_length for name, t in self.tokenizers.items()}
        if (setting := self.parameters.get("max_sequence_length")) and self.family.tokenizers[-1] in limits:
            limits[self.family.tokenizers[-1]] = self.generation.get(setting.name, setting.default)
        return [
            (getattr(t, "tokenizer", t)(caption, verbose=False).input_ids, limits[name])
            for name, t in self.tokenizers.items()
        ]

    def _stock_call(self, captions: Sequence[str], scheduler: Any, **more: Any) -> Any:
        vars(self.plain)["scheduler"] = scheduler
        arguments = self.generation | self.unguided | {"prompt": list(captions), "generator": torch.Generator()} | more
        return inspect.unwrap(type(self.plain).__call__)(self.plain, **arguments)

    @torch.no_grad()
    def record(self, captions: Sequence[str]) -> Call:
        """The prompted rows of the first denoiser call that generating these captions would make."""
        streams: dict[str, list[list[int]]] = {}

        def note(name: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            ids = list(args[0] if args else kwargs["input_ids"])
            if self.family.ragged:
                start = getattr(self.pipe, "prompt_template_encode_start_idx", 0)
                ids = [row[mask.bool()][start:] for row, mask in zip(ids, kwargs["attention_mask"], strict=True)]
            streams.setdefault(name, [row.tolist() for row in ids])

        def stop(call: Call, _: Any) -> None:
            raise _Recorded(call.rows(call.prompted(len(captions))))

        self.pipe.maybe_free_model_hooks()
        with self.denoiser.intercepted(stop), ExitStack() as hooks:
            for name in self.family.stream:
                if (encoder := getattr(self.pipe, name)) is not None:
                    hooks.enter_context(encoder.register_forward_pre_hook(partial(note, name), with_kwargs=True))
            try:
                self._stock_call(captions, copy.deepcopy(self.pipe.scheduler))
            except _Recorded as recorded:
                parts = [streams[name] for name in self.family.stream if name in streams]
                ids = [[token for part in row for token in part] for row in zip(*parts, strict=True)]
                return replace(recorded.args[0], ids=ids or None)
        raise ValueError("The pipeline never called its denoiser. Check the steps in `generation`.")

    def calls(self, captions: Sequence[str]) -> Iterator[Call]:
        """The captions in order, in batches of an even size."""
        for chunk in batched(captions, self.batch * max(ENCODED // self.batch, 1)):
            call = self.record(chunk)
            yield from (call.rows(slice(i, i + self.batch)) for i in range(0, len(chunk), self.batch))

    def generate(self, captions: Sequence[str], seeds: Sequence[int]) -> None:
        """Take every step of a generation, with the user's guidance."""
        options = {key: self.parameters[key].default for key in self.unguided} | self.guided
        if (negative := options.pop("negative_prompt", None)) is not None:
            options["negative_prompt"] = [negative if isinstance(negative, str) else negative[0]] * len(captions)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._stock_call(
            captions, copy.deepcopy(self.pipe.scheduler), generator=generators, output_type="latent", **options
        )

    def decode(self, clean: Tensor) -> Tensor:
        """Pictures [rows, 3, height, width] in 0..1, with gradients: a stock call whose every step gives `clean`."""
        scheduler, latents = copy.deepcopy(self.pipe.scheduler), clean.to(self.first.latents)
        scheduler.step = lambda *_, **__: (latents, latents)
        with self.denoiser.intercepted(lambda call, _: (call.given,)):
            return self._stock_call(["a picture"] * len(clean), scheduler, output_type="pt").images
