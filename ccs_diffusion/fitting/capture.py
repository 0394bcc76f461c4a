"""Captions to activations, which are shown to an observer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.fitting.network import Call, Network
from ccs_diffusion.fitting.steps import Step, Task
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.templates import Pair


@dataclass(frozen=True)
class Pass:
    call: Call
    captions: Sequence[str]
    band: Tensor  # [rows]
    first: bool  # of its captions. For pictures it is on pure noise, which is where the gate decides
    leader: list[int]  # for each row, the one whose outputs it goes on with: itself, if it runs freely

    @property
    def free(self) -> list[int]:
        return [row for row, leader in enumerate(self.leader) if row == leader]

    def freely(self, rows: list[int]) -> Pass:
        """These rows, with no leader."""
        captions = [self.captions[row] for row in rows]
        return Pass(self.call.rows(rows), captions, self.band[rows], self.first, list(range(len(rows))))


@dataclass(frozen=True)
class Trial:
    """Held-out pairs: the call with the concept, and the prediction under either caption."""

    call: Call
    first: bool
    unedited: Tensor
    wanted: Tensor


type Observer = Callable[[str, Activations, Pass], None]


class Capture(ABC):
    """Paired rows go in twos: with the concept, and without."""

    checks: int  # how many batches it takes to estimate a held-out loss
    modules: list[nn.Module]  # all that a loss's gradient may pass through

    def __init__(self, network: Network, device: torch.device, seed: int, progress: tqdm | None) -> None:
        self.network, self.device, self.generator = network, device, torch.Generator().manual_seed(seed)
        self.progress = tqdm(disable=True) if progress is None else progress

    def reseeded(self, seed: int) -> Self:
        other = copy(self)
        other.generator = torch.Generator().manual_seed(seed)
        return other

    @abstractmethod
    def calls(self, captions: Sequence[str]) -> Iterator[Call]:
        """The captions in order, in batches."""

    @abstractmethod
    def run(
        self, captions: Sequence[str], observe: Observer | None = None, *, paired: bool = False
    ) -> Iterator[tuple[Pass, Tensor]]:
        """Yields each pass, with what the model made of it."""

    @abstractmethod
    def sample(self, site: str, seen: Activations, current: Pass, count: int, paired: bool = False) -> Activations:
        """About `count` tokens of each row. With `paired`, every second row gives the twins of the row before."""

    @abstractmethod
    def trial(self, current: Pass, made: Tensor) -> Trial:
        """From what a paired run yielded."""

    @abstractmethod
    def step(self, task: Task, move: Move, example: tuple[Pass, Tensor], rows: list[int]) -> Step:
        """A batch to train on, from some rows of what a paired run yielded first."""

    def leans(self, pairs: Sequence[Pair], survey: Survey) -> dict[str, Tensor]:
        """By site, a constant move [1, d] towards the concept, which the subspace is to hold. Pictures need none."""
        return {}

    def trials(self, pairs: Sequence[Pair]) -> list[Trial]:
        return [self.trial(*result) for result in self.run(list(chain(*pairs)), paired=True)]
