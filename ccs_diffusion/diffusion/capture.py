"""Captions to activations: a denoiser pass on pure noise and one on the predicted picture, shown to an observer."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.moments import clip_outliers
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.tokens import Packed
from ccs_diffusion.core.trees import moved
from ccs_diffusion.diffusion.calls import INPUT, TEXT, Call
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.diffusion.steps import PictureStep
from ccs_diffusion.fitting import capture
from ccs_diffusion.fitting.alignment import token_weights, twin_tokens
from ccs_diffusion.fitting.capture import Observer, Pass, Trial
from ccs_diffusion.fitting.network import WITH, WITHOUT
from ccs_diffusion.fitting.steps import Task

GATE_SITES = 24  # the most that a gate reads
SAMPLE = 2**20  # about how many numbers the gate keeps of one caption
FEWEST = 32  # tokens of a row, below which outliers and evidence cannot be judged
PURE_NOISE = 0.25  # the share of training rows at the start of a generation, where the layout is decided
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1) however many are taken


class Capture(capture.Capture):
    """Rows go in twos that share their latents and timesteps."""

    checks = 32  # a few rows at a fork in the layout carry most of the loss

    def __init__(self, probe: Probe, seed: int, progress: tqdm | None = None) -> None:
        super().__init__(probe.denoiser, probe.first.device, seed, progress)
        self.probe, self.denoiser = probe, probe.denoiser
        self.modules = [self.denoiser.module, *filter(None, [probe.pipe.vae])]
        sites = [site for site in self.denoiser.sites if not site.endswith(TEXT)]
        self.gate_sites = sites[:: -(-len(sites) // GATE_SITES)]

    def calls(self, captions: Sequence[str]) -> Iterator[Call]:
        return self.probe.calls(captions)

    def noise(self, like: Tensor) -> Tensor:
        noise = torch.randn((len(like) + 1) // 2, *like.shape[1:], generator=self.generator)
        return noise.repeat_interleave(2, dim=0)[: len(like)].to(like.device)

    def shown(self, current: Pass, observe: Observer | None) -> Tensor:
        sites = self.denoiser.sites if observe or len(current.free) < len(current.call) else ()
        clean = self.denoiser.predict(current.call, {site: partial(_tap, observe, current, site) for site in sites})
        if not clean.isfinite().all():
            raise ValueError("The denoiser's output is not finite. Load the model in float32 or bfloat16.")
        return clean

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
                yield current, (clean := self.shown(current, observe))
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
            chosen[1::2] = twin_tokens(ids, rows, length, to_padding=site == INPUT)[::2].gather(1, chosen[::2])
        return seen.at(tuple(moved([torch.arange(rows)[:, None], chosen], seen.output.device)))

    def trial(self, current: Pass, made: Tensor) -> Trial:
        """A paired pass gave the leaders' own predictions. This adds those of the followers."""
        followers, clean = [row ^ 1 for row in current.free], made.clone()
        clean[followers] = self.denoiser.predict(current.call.rows(followers), {})
        return Trial(current.call.rows(WITH), current.first, clean[WITH], clean[WITHOUT])

    def step(self, task: Task, move: Move, example: tuple[Pass, Tensor], rows: list[int]) -> PictureStep:
        """On the predicted picture, with fresh noise."""
        (first, clean), schedule = example, self.denoiser.schedule
        call, noise = first.call.rows(rows), self.noise(clean[rows])
        fraction, chance = (
            torch.rand(2, len(rows) // 2, generator=self.generator).repeat_interleave(2, 1).to(self.device)
        )
        t, start = schedule.time(fraction), chance < PURE_NOISE
        x = schedule.renoise(clean[rows], noise, t)
        x[start] = noise[start]
        call, seed = call.at(x, call.time.where(start, t)), int(torch.randint(2**31, (), generator=self.generator))
        return PictureStep(self.probe, task, move, call, [first.captions[row] for row in rows], seed)

    def looks(self, site: str, seen: Activations, current: Pass) -> Packed:
        """What the gate keeps of the rows that run freely."""
        count = SAMPLE // (len(self.gate_sites) * seen.output.shape[2])
        return Packed.of(clip_outliers(self.sample(site, seen, current, count).output[current.free]))


def _tap(observe: Observer | None, current: Pass, site: str, seen: Activations) -> Tensor:
    if observe:
        observe(site, seen, current)
    rows, length = seen.output.shape[:2]
    if len(current.free) == rows or site == INPUT:  # the later sites must learn the concept too, for its other names
        return seen.output
    if not site.endswith(TEXT):
        return seen.output[moved(torch.tensor(current.leader), seen.output.device)]
    tokens = twin_tokens(current.call.ids, rows, length)
    tokens[current.free] = torch.arange(length)
    return seen.output[torch.tensor(current.leader)[:, None], tokens]
