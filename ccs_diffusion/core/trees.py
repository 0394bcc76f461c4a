"""Tensors nested in dataclasses and dictionaries: moving and stacking them, and rounding them as a file will."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor


def map_tensors[T](f: Callable[..., Any], *trees: T) -> T:
    """The first tree with each tensor replaced by f of the tensors at that place in all the trees."""
    first: Any = trees[0]
    if isinstance(first, Tensor):
        return f(*trees)
    if isinstance(first, dict):
        return type(first)({key: map_tensors(f, *(tree[key] for tree in trees)) for key in first})  # type: ignore
    if isinstance(first, list):
        return [map_tensors(f, *items) for items in zip(*trees, strict=True)]  # type: ignore
    if is_dataclass(first) and not isinstance(first, type):
        parts = {x.name: map_tensors(f, *(getattr(tree, x.name) for tree in trees)) for x in fields(first)}
        return replace(first, **parts)  # type: ignore[return-value]
    return first


def moved[T](tree: T, device: torch.device | str) -> T:
    """A copy to a CUDA device is only queued, so that the host does not wait."""
    return map_tensors(lambda x: x.to(device, non_blocking=torch.device(device).type == "cuda"), tree)


def stacked[T](trees: Sequence[T], device: torch.device | str) -> T:
    return map_tensors(lambda *xs: torch.stack([x.to(device) for x in xs]), *trees)


def part[T](tree: T, i: int) -> T:
    """One of a stack, on the CPU."""
    return map_tensors(lambda x: x[i].cpu().clone(), tree)


def halve(basis: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix as float16 times one power of two per column, which keeps any scale inside float16's range."""
    scale = torch.exp2(torch.frexp(basis.abs().amax(-2, keepdim=True)).exponent.sub(14).clamp(min=-126).float())
    return (basis / scale).half(), scale


def rounded(basis: Tensor) -> Tensor:
    """The float32 matrix that `halve` loses nothing of. A fit keeps this, so that a reloaded concept is identical."""
    values, scale = halve(basis.detach().float())
    return (values.float() * scale).contiguous()
