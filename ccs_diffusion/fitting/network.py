"""A model as a fit sees it: named sites, and calls that can be tapped."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion.core.maps import Move, Stack, steered
from ccs_diffusion.core.sites import Tap
from ccs_diffusion.core.steers import Delta
from ccs_diffusion.core.trees import moved
from ccs_diffusion.core.weights import Weights

type Call = Any  # a batch of the model's input. It has a length, and `rows(index)` gives a part of it

WITH, WITHOUT = slice(0, None, 2), slice(1, None, 2)  # the rows of paired captions


class Network(ABC):
    module: Any
    sites: list[str]

    @abstractmethod
    def tapped(self, call: Call, taps: Mapping[str, Tap]) -> AbstractContextManager[Call]:
        """Pass the named sites through their taps, in the call that this yields."""

    @abstractmethod
    def output(self, call: Call) -> Tensor:
        """What the model predicts, row by row, in a form whose squared differences mean something."""

    @abstractmethod
    def band(self, call: Call) -> Tensor:
        """Each row's band of noise levels."""

    @abstractmethod
    def checkpointed(self) -> AbstractContextManager[None]:
        """With gradient checkpointing on."""

    def shares(self) -> dict[str, float]:
        """What to scale some sites' maps by: each is fitted as if alone, and together they take away too much."""
        return {}

    def predict(self, call: Call, taps: Mapping[str, Tap]) -> Tensor:
        with self.tapped(call, taps) as through:
            return self.output(through)

    def taps(self, call: Call, move: Move) -> dict[str, Tap]:
        """The move on every row of the call. Its weights, if it has any, are the caller's to swap in."""
        band = self.band(call)
        maps, steers = moved(move.maps, band.device), moved(move.steers, band.device)
        gain = torch.full_like(band, move.gain, dtype=torch.float32)
        taps = {site: partial(Stack.of([(0, g)]), band=band, strengths=gain[:, None]) for site, g in maps.items()}
        return {**taps, **{site: partial(steered, steer, band, gain) for site, steer in steers.items()}}

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.module)

    def reweighted(self, deltas: Iterable[tuple[str, Delta, float]]) -> AbstractContextManager[None]:
        return self.weights.swapped(self.weights.changed(deltas)) if (deltas := list(deltas)) else nullcontext()
