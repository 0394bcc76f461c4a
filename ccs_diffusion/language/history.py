"""What the gates made of a text's earlier tokens. It travels with the key-value cache, which holds the same tokens."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

KEPT = "ccs_gate_scores"  # the cache's attribute


def _cache(values: Any) -> Cache | None:
    return next((x for x in values if isinstance(x, Cache)), None)


class History:
    """Follows a model's calls. Its tables are indexed by a token's position in its text, whatever the padding."""

    def __init__(self) -> None:
        self.tables: dict[Hashable, Tensor] = {}  # each [rows, positions, channels]
        self.positions, self.length = torch.zeros(0), 0  # [rows, tokens] of this call, where padding has 0

    def _before(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = next(x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None)
        cache, mask, (rows, count) = _cache(kwargs.values()), kwargs.get("attention_mask"), given.shape[:2]
        if isinstance(mask, Tensor) and mask.ndim == 2:
            positions = ((mask.long().cumsum(1) - 1) * mask.long())[:, -count:]
        elif (positions := kwargs.get("position_ids")) is None:
            positions = torch.arange(count, device=given.device) + (0 if cache is None else cache.get_seq_length())
        self.positions = (positions[0] if positions.ndim == 3 else positions).expand(rows, count)
        self.length = int(self.positions.max()) + 1
        self.tables = {} if cache is None else vars(cache).setdefault(KEPT, {})

    def _after(self, _: Any, __: Any, output: Any) -> None:
        """The model may have made the cache itself."""
        if (cache := _cache(output.values() if isinstance(output, dict) else output)) is not None:
            vars(cache)[KEPT] = self.tables

    @staticmethod
    def _reorder(cache: Cache, beams: Tensor) -> Cache:
        cache.reorder_cache(beams)
        vars(cache)[KEPT] = {key: x[beams.to(x.device)] for key, x in vars(cache)[KEPT].items()}
        return cache

    @contextmanager
    def following(self, model: Any) -> Iterator[None]:
        """Beam search lets a model reorder its own cache, and that is how the tables follow the beams."""
        decoder, outer = model.get_decoder(), vars(model).get("_reorder_cache")
        with (
            decoder.register_forward_pre_hook(self._before, with_kwargs=True),
            decoder.register_forward_hook(self._after),
        ):
            try:
                model._reorder_cache = self._reorder
                yield
            finally:
                del model._reorder_cache
                if outer:
                    model._reorder_cache = outer

    def record(self, key: Hashable, values: Tensor) -> Tensor:
        """Put this call's values [rows, tokens, channels] in a table, and return it. Unseen positions hold 0."""
        table = self.tables.get(key)
        if table is None or len(table) != len(values):
            table = values[:, :0]
        index = self.positions.to(values.device)[..., None].expand_as(values)
        self.tables[key] = F.pad(table, (0, 0, 0, self.length - table.shape[1])).scatter(1, index, values)
        return self.tables[key]
