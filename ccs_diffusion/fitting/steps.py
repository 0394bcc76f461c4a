"""One batch of training, as a loss sees it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.fitting.network import WITH, WITHOUT, Call, Network


@dataclass(frozen=True)
class Task:
    """What every step of one training shares."""

    calls: Callable[[Sequence[str]], Iterator[Call]]
    difference: float  # the mean squared difference between a pair's predictions
    energy: float  # and between its concept coordinates, summed over coordinates and sites
    neutral: list[str]

    @cached_property
    def neutral_calls(self) -> list[Call]:
        return list(self.calls(self.neutral))


class Step(ABC):
    """Each tensor is computed when a loss first asks for it. Predictions have one row per pair."""

    def __init__(
        self, network: Network, task: Task, move: Move, pairs: Call, prompts: Sequence[str], seed: int
    ) -> None:
        self.task, self._move, self._source, self._target = task, move, pairs.rows(WITH), pairs.rows(WITHOUT)
        self.prompts, self.counterfactual_prompts = list(prompts[WITH]), list(prompts[WITHOUT])
        self._network, self.device = network, pairs.device
        self._edits = network.taps(self._source, move)
        self._taps = {site: partial(self._tap, site) for site in network.sites}
        self._editing, self._rng = True, random.Random(seed)
        self._z: dict[str, Tensor] = {}

    @abstractmethod
    def _real(self, site: str, z: Tensor, call: Call) -> Tensor:
        """Which of a site's tokens count: [rows, tokens]."""

    def _through(self, call: Call) -> Call:
        """The call, tapped at the sites that are among its arguments."""
        return call

    def _alike(self, neutral: Call) -> Call:
        """A neutral call, in the state that this step's is in."""
        return neutral

    @contextmanager
    def open(self) -> Iterator[None]:
        """The edit stays on for the backward pass, in which checkpointing runs the blocks again."""
        deltas = ((name, delta, 1.0) for name, delta in self._move.weights.items())
        with self._network.tapped(self._source, self._taps), self._network.reweighted(deltas):
            yield

    def _tap(self, site: str, seen: Activations) -> Tensor:
        h = self._edits[site](seen) if self._editing and site in self._edits else seen.output
        self._z[site] = h.float() @ g.subspace.read if (g := self._move.maps.get(site)) else h
        return h

    def _run(self, call: Call, edited: bool) -> tuple[Tensor, dict[str, Tensor]]:
        self._editing, names = edited, () if edited else self._move.weights
        own = (
            self._network.weights.swapped({k: self._network.weights.own[k] for k in names}) if names else nullcontext()
        )
        with torch.set_grad_enabled(edited and torch.is_grad_enabled()), own:
            output = self._network.output(self._through(call))
        self._editing = True
        return output, dict(self._z)

    @cached_property
    def _edited(self) -> tuple[Tensor, dict[str, Tensor]]:
        return self._run(self._source, edited=True)

    @cached_property
    def _wanted(self) -> tuple[Tensor, dict[str, Tensor]]:
        return self._run(self._target, edited=False)

    @property
    def prediction(self) -> Tensor:
        """For `prompts`, edited."""
        return self._edited[0]

    @property
    def counterfactual(self) -> Tensor:
        """For `counterfactual_prompts`, unedited."""
        return self._wanted[0]

    @cached_property
    def unedited(self) -> Tensor:
        """For `prompts`, unedited."""
        return self._run(self._source, edited=False)[0]

    @cached_property
    def drift(self) -> Tensor:
        """What the edit, without its gate, changes in the predictions for neutral captions."""
        call = self._rng.choice(self.task.neutral_calls)
        call = self._alike(call.rows(self._rng.choices(range(len(call)), k=len(self._source))))
        return self._run(call, edited=True)[0] - self._run(call, edited=False)[0]

    @property
    def coordinates(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By site, the concept coordinates [tokens, k] of the edited pass and of the counterfactual one.

        A baseline has no subspace: it gets each row's mean token [rows, d].
        """

        def tokens(site: str, z: Tensor, call: Call) -> Tensor:
            real = self._real(site, z, call).to(z.device)
            return (
                z[real]
                if self._move.maps
                else (z.float() * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)
            )

        edited, wanted = self._edited[1], self._wanted[1]
        sites = [*self._move.maps, *self._move.steers] or edited
        return {s: (tokens(s, edited[s], self._source), tokens(s, wanted[s], self._target)) for s in sites}
