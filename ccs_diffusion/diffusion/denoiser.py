"""A pipeline's denoiser as the method sees it: named sites, and calls that can be tapped or taken over."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion.core.sites import Tap
from ccs_diffusion.diffusion.calls import INPUT, POOLED, TEXT, Call
from ccs_diffusion.diffusion.families import Family
from ccs_diffusion.diffusion.processors import tapped
from ccs_diffusion.diffusion.schedule import Schedule
from ccs_diffusion.fitting.network import Network

type Handler = Callable[[Call, Callable[[Call], Any]], Any]

# Held-out pairs cannot choose these: they lack the other words for the concept, which only later sites catch.
INPUT_SHARE, IMAGE_SHARE = 0.55, 0.35


def is_image(site: str) -> bool:
    return site != POOLED and not site.endswith(TEXT)


def attentions(module: Any, family: Family) -> dict[str, Any]:
    """The modules that carry text into the picture. Compiling a model does not change their names."""
    named = ((name.replace("_orig_mod.", ""), m) for name, m in module.named_modules() if "heads" in vars(m))
    return {name: m for name, m in named if re.fullmatch(family.attention, name) and hasattr(m, "processor")}


class Denoiser(Network):
    def __init__(self, pipe: Any, family: Family) -> None:
        self.family, self.module, self.schedule = family, getattr(pipe, family.denoiser), Schedule(pipe.scheduler)
        if getattr(self.module, "is_cache_enabled", False):
            raise ValueError(
                f"{type(self.module._cache_config).__name__} skips blocks, and the edit with them. "
                f"Call `pipe.{family.denoiser}.disable_cache()` first."
            )
        self.attentions = attentions(self.module, family)
        self.sites = [POOLED] * bool(family.pooled) + [INPUT] * bool(family.stream)
        for name in self.attentions:  # nothing reads the text stream after the last block
            self.sites += [name, name + TEXT] if family.stream and name != [*self.attentions][-1] else [name]

    @contextmanager
    def tapped(self, call: Call, taps: Mapping[str, Tap]) -> Iterator[Call]:
        layout = call.layout if self.family.stream else None
        with ExitStack() as wrappers:
            for name, attention in self.attentions.items():
                if name in taps or name + TEXT in taps:
                    wrappers.enter_context(tapped(attention, taps.get(name), taps.get(name + TEXT), layout))
            yield call.through(taps)

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        with ExitStack() as undo:
            if not self.module.is_gradient_checkpointing:
                self.module.enable_gradient_checkpointing()
                undo.callback(self.module.disable_gradient_checkpointing)
            yield

    def shares(self) -> dict[str, float]:
        joint = {site: IMAGE_SHARE for site in self.sites if is_image(site)} | {INPUT: INPUT_SHARE}
        return joint if self.family.stream else {}

    def band(self, call: Call) -> Tensor:
        return self.schedule.band(call.time)

    def output(self, call: Call) -> Tensor:
        """The clean latents that the denoiser predicts."""
        args, kwargs = call.split()
        output = self.module(*args, **kwargs)[0]
        if isinstance(output, list):  # Z-Image, whose time runs the other way
            output = -torch.stack(output).squeeze(2)
        return self.schedule.clean(output, call.latents, call.time)

    @contextmanager
    def intercepted(self, handle: Handler, unprompted: Handler | None = None) -> Iterator[None]:
        """Give each call of the denoiser to `handle`, with a function that runs one. Where guidance makes a second
        call, without the prompt, that goes to `unprompted` if there is one.

        This takes the slot that `Module.compile` fills. Unlike a hook, it lies outside whatever is compiled.
        """
        slots = vars(self.module)
        original, last = slots.get("_compiled_call_impl"), None

        def run(call: Call) -> Any:
            args, kwargs = call.split()
            return (original or self.module._call_impl)(*args, **kwargs)

        def intercept(*args: Any, **kwargs: Any) -> Any:
            nonlocal last
            call = Call(self.family, dict([*enumerate(args), *kwargs.items()]), self.module.config)
            second = self.family.guidance == "second call" and call.given is last
            last = None if second else call.given
            return (unprompted if second and unprompted else handle)(call, run)

        try:
            slots["_compiled_call_impl"] = intercept
            yield
        finally:
            del slots["_compiled_call_impl"]
            if original is not None:
                slots["_compiled_call_impl"] = original
