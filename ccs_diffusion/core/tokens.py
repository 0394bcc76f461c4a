"""A bounded sample of one site's tokens. Every map is fitted from one, so memory does not grow with the pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ccs_diffusion.core.moments import outlier_scale
from ccs_diffusion.core.sites import Activations, Source
from ccs_diffusion.core.trees import map_tensors


@dataclass(frozen=True)
class Packed:
    """Tokens [..., n, d] on the CPU in half the memory: their mean, and each one's distance from it."""

    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Self:
        mean = x.mean(-2, keepdim=True)
        return cls(mean.cpu(), (x - mean).bfloat16().cpu())

    def unpack(self, device: torch.device | str) -> Tensor:
        return self.mean.to(device) + self.spread.to(device)


def joined(parts: Sequence[Packed], device: torch.device | str) -> Tensor:
    return torch.cat([x.unpack(device) for x in parts])


@dataclass(frozen=True)
class Twins[T]:
    """Tokens of captions without the concept, each with δ = with - without. All are [..., n, width]."""

    inputs: T
    heads: T
    delta_heads: T
    output: T
    delta: T
    band: Tensor  # [..., n]

    def of(self, source: Source) -> tuple[T, T]:
        """The tokens of u or of h, and their differences."""
        return (self.heads, self.delta_heads) if source == "heads" else (self.output, self.delta)


def twins(present: Activations, absent: Activations, band: Tensor, keep: int) -> Twins[Packed]:
    """The first `keep` tokens of each row. The further an outlier is past the cap, the less it and its twin count."""
    scale = torch.minimum(*(outlier_scale(side.heads.float()) for side in (present, absent)))[:, :keep].square()

    def pack(with_it: Tensor, without: Tensor) -> tuple[Packed, Packed]:
        with_it, without = ((x[:, :keep] * scale).flatten(0, 1) for x in (with_it, without))
        return Packed.of(without), Packed.of(with_it - without)

    output = pack(present.output, absent.output)
    heads = pack(present.heads, absent.heads) if absent.projected else output
    inputs = Packed.of(absent.inputs[:, :keep].float().flatten(0, 1))
    return Twins(inputs, *heads, *output, band.repeat_interleave(scale.shape[1]).cpu())


def unpacked(parts: Sequence[Twins[Packed]], device: torch.device | str) -> Twins[Tensor]:
    whole = [
        Twins(**{key: x.unpack(device) if isinstance(x, Packed) else x.to(device) for key, x in vars(t).items()})
        for t in parts
    ]
    return map_tensors(lambda *xs: torch.cat(xs), *whole)
