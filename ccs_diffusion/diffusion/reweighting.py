"""Applies the baselines that edit weights, which act on every row of a call."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion.concept import Edit
from ccs_diffusion.core.weights import Weights
from ccs_diffusion.diffusion.calls import Call


class Reweighting:
    """Pictures whose gates or windows differ need different weights, so each such group costs a run of its own."""

    def __init__(self, weights: Weights, edits: Mapping[int, Edit]) -> None:
        self.weights, self.edits = weights, edits
        self.latest: tuple[tuple[bool, ...], dict[str, Tensor]] = (), {}

    def _changed(self, group: tuple[bool, ...]) -> dict[str, Tensor]:
        if group != self.latest[0]:
            deltas = (
                (name, delta, float(e.knobs(move)[0]))
                for e in compress(self.edits.values(), group)
                for move in e.moves
                for name, delta in move.weights.items()
                if e.acts_at(name)
            )
            self.latest = group, self.weights.changed(deltas)
        return self.latest[1]

    def __call__(self, call: Call, run: Callable[[Call], Any], active: Tensor) -> Any:
        """`active` is [pictures, edits]."""
        groups, outputs = list(map(tuple, active[:, list(self.edits)].bool().tolist())), {}
        for group in dict.fromkeys(groups):
            with self.weights.swapped(self._changed(group)):
                outputs[group] = run(call)[0]
        rows = [outputs[groups[row % len(groups)]][row] for row in range(len(call))]
        return (rows if isinstance(call.given, list) else torch.stack(rows),)
