"""Running a model with some weights changed. Its own tensors are set aside, never written to."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ccs_diffusion.core.steers import Delta


@contextmanager
def constant(model: nn.Module) -> Iterator[None]:
    """The weights take no gradient, and let one pass. For those loaded in inference mode, plain views stand in."""
    slots: list[Any] = [slot for owner in model.modules() for slot in (owner._parameters, owner._buffers)]
    with ExitStack() as undo:
        for slot, key, x in [(own, *item) for own in slots for item in own.items() if item[1] is not None]:
            if x.is_inference() and not x.is_meta:
                undo.callback(slot.update, {key: x})
                slot[key] = torch.from_dlpack(x.detach())
            elif x.requires_grad and not x.is_inference():
                undo.callback(x.requires_grad_(False).requires_grad_, True)
        yield


class Weights:
    """A model's weights by name. Compiling it, or loading a LoRA into it, does not change the names."""

    def __init__(self, model: nn.Module) -> None:
        self.slots = {
            f"{name}.{key}".replace("_orig_mod.", "").replace("base_layer.", "").lstrip("."): (owner._parameters, key)
            for name, owner in model.named_modules()
            for key, p in owner._parameters.items()
            if p is not None and "lora_" not in name
        }
        self.own: dict[str, Tensor] = {name: slot[key] for name, (slot, key) in self.slots.items()}
        hidden = any(p.is_meta or not p.is_floating_point() or p.element_size() < 2 for p in self.own.values())
        if hidden or any(getattr(m, "fused_projections", False) or hasattr(m, "_hf_hook") for m in model.modules()):
            raise ValueError(
                "This method edits weights, but the model's are offloaded, quantised or fused. Load the model plainly, "
                "or use a method that edits activations."
            )

    def changed(self, deltas: Iterable[tuple[str, Delta, float]]) -> dict[str, Tensor]:
        """W + Σ strength ΔW, for each weight that is named."""
        sums: dict[str, Tensor] = {}
        for name, delta, strength in deltas:
            sums[name] = sums.get(name, self.own[name].detach()) + strength * delta.dense(self.own[name].device)
        return {name: x.to(self.own[name].dtype) for name, x in sums.items()}

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        places = [(*self.slots[name], x) for name, x in weights.items()]
        before = [slot[key] for slot, key, _ in places]
        try:
            for slot, key, x in places:
                slot[key] = x
            yield
        finally:
            for (slot, key, _), own in zip(places, before, strict=True):
                slot[key] = own
