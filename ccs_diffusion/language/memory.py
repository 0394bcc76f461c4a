"""What gates remember of earlier tokens. It rides in the key-value cache, to follow beams, rollbacks and copies."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DummyLayer
from transformers.generation.continuous_batching import PagedAttentionCache


class Memory(DummyLayer):
    """A layer past the model's last, which the model never reads."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: dict[Hashable, Tensor] = {}  # each [rows, tokens, ...]

    def extended(self, key: Hashable, scores: Tensor) -> Tensor:
        self.scores[key] = torch.cat([self.scores[key], scores], dim=1) if key in self.scores else scores
        return self.scores[key]

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        self.scores = {key: change(x) for key, x in self.scores.items()}

    def reset(self) -> None:
        self.scores = {}

    def crop(self, tokens_to_remove: int) -> None:
        self._change(lambda x: x[:, : tokens_to_remove or None])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda x: x.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)


def _layers(values: Iterable[Any]) -> list[Any]:
    """Of the cache among the values."""
    return next((getattr(x, "self_attention_cache", x).layers for x in values if isinstance(x, Cache)), [])


def remembers(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Not with a cache that has no layers, as RWKV's, nor in continuous batching, where requests share a row."""
    paged = any(isinstance(x, PagedAttentionCache) for x in arguments.values())
    return model._supports_default_dynamic_cache() and not paged


def recalled(arguments: Mapping[str, Any]) -> Memory:
    return next((x for x in _layers(arguments.values()) if isinstance(x, Memory)), Memory())


def keep(memory: Memory, output: Any) -> None:
    """Only after a pass: a cache may be made in it, and may add the model's own layers as it goes."""
    if (layers := _layers(output.values() if isinstance(output, Mapping) else output)) and memory not in layers:
        layers.append(memory)


def unpadded(arguments: Mapping[str, Any], length: int) -> Tensor:
    """[rows or 1, length], of a pass's new tokens. With a static cache, only the positions tell padding apart."""
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -length:].bool()
    if positions is None:
        return torch.ones(1, length, dtype=torch.bool)
    positions = positions[0] if positions.ndim == 3 else positions  # models that also read pictures have several
    return positions.diff(append=positions[:, -1:] + 1) != 0
