"""Captions to activations: a denoiser pass on pure noise and one on the predicted picture, shown to an observer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccs_diffusion.core.moments import clip_outliers
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.tokens import Packed
from ccs_diffusion.core.trees import moved
from ccs_diffusion.diffusion.alignment import token_weights, twin_tokens
from ccs_diffusion.diffusion.calls import Call
from ccs_diffusion.diffusion.denoiser import TEXT
from ccs_diffusion.diffusion.probe import Probe

GATE_SITES = 24  # the most that a gate reads
SAMPLE = 2**20  # about how many numbers the gate keeps of one caption
FEWEST = 32  # tokens of a row, below which outliers and evidence cannot be judged
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1) however many are taken


@dataclass(frozen=True)
class Pass:
    call: Call
    captions: Sequence[str]
    band: Tensor  # [rows]
    first: bool  # on pure noise, which is where the gate decides
    leader: list[int]  # for each row, the one whose outputs it goes on with: itself, if it runs freely

    @property
    def free(self) -> list[int]:
        return [row for row, leader in enumerate(self.leader) if row == leader]


type Observer = Callable[[str, Activations, Pass], None]


class Capture:
    """Rows go in twos that share their latents and timesteps."""

    def __init__(self, probe: Probe, seed: int, progress: tqdm | None = None) -> None:
        self.probe, self.denoiser = probe, probe.denoiser
        self.progress = tqdm(disable=True) if progress is None else progress
        self.generator = torch.Generator().manual_seed(seed)
        sites = [site for site in self.denoiser.sites if not site.endswith(TEXT)]
        self.gate_sites = sites[:: -(-len(sites) // GATE_SITES)]

    def noise(self, like: Tensor) -> Tensor:
        noise = torch.randn((len(like) + 1) // 2, *like.shape[1:], generator=self.generator)
        return noise.repeat_interleave(2, dim=0)[: len(like)].to(like.device)

    def run(
        self, captions: Sequence[str], observe: Observer | None = None, *, paired: bool = False, passes: int = 2
    ) -> Iterator[tuple[Pass, Tensor]]:
        """Run the captions on pure noise, then on their predicted picture renoised; yield each pass's prediction.

        With `paired`, one caption of each two leads and the other takes over its output at every site, once
        observed. Both then meet the same queries, so a site's difference is its own.
        """
        schedule, done = self.denoiser.schedule, 0
        phase = float(torch.rand((), generator=self.generator))
        for call in self.probe.calls(captions):
            rows = torch.arange(len(call))
            pair = (done + rows) // 2
            leader = (rows - rows % 2 + pair % 2 if paired else rows).tolist()
            spread, usual = ((phase + pair * GOLDEN) % 1).to(call.time), (pair % 4 < 2).to(call.time.device)
            # Half start where the user's schedule does. The rest cover the starts of other schedules.
            t = call.time if schedule.flow else call.time.where(usual, schedule.time(1 - spread.square() / 4))
            x = self.noise(call.latents)
            for i in range(passes):
                current = Pass(call.at(x, t), captions[done : done + len(call)], schedule.band(t), i == 0, leader)
                sites = self.denoiser.sites if observe or paired else ()
                clean = self.denoiser.predict(current.call, {s: partial(_tap, observe, current, s) for s in sites})
                if not clean.isfinite().all():
                    raise ValueError("The denoiser's output is not finite. Load the model in float32 or bfloat16.")
                yield current, clean
                t = schedule.time(spread)
                x = schedule.renoise(clean, self.noise(x), t)
            done += len(call)
            self.progress.update(len(call))

    def sample(self, site: str, seen: Activations, current: Pass, count: int, paired: bool = False) -> Activations:
        """`count` tokens of each row, drawn at random. With `paired`, every second row gives its leader's twins."""
        rows, length = seen.output.shape[:2]
        ids = current.call.ids if site.endswith(TEXT) else None
        weights = token_weights(ids, rows, length)
        count = min(max(count, FEWEST), int((weights > 0).sum(1).min()))
        chosen = torch.multinomial(weights, count, generator=self.generator)
        if paired:
            chosen[1::2] = twin_tokens(ids, rows, length)[::2].gather(1, chosen[::2])
        return seen.at(tuple(moved([torch.arange(rows)[:, None], chosen], seen.output.device)))

    def looks(self, site: str, seen: Activations, current: Pass) -> Packed:
        """What the gate keeps of the rows that run freely."""
        count = SAMPLE // (len(self.gate_sites) * seen.output.shape[2])
        return Packed.of(clip_outliers(self.sample(site, seen, current, count).output[current.free]))


def _tap(observe: Observer | None, current: Pass, site: str, seen: Activations) -> Tensor:
    if observe:
        observe(site, seen, current)
    rows, length = seen.output.shape[:2]
    if len(current.free) == rows:
        return seen.output
    if not site.endswith(TEXT):
        return seen.output[moved(torch.tensor(current.leader), seen.output.device)]
    tokens = twin_tokens(current.call.ids, rows, length)
    tokens[current.free] = torch.arange(length)
    return seen.output[torch.tensor(current.leader)[:, None], tokens]
