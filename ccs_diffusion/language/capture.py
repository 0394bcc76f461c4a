"""Texts to activations. The two texts of a pair are given one continuation, where the concept has its effect."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import batched

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccs_diffusion.baselines.closed import Means
from ccs_diffusion.core.maps import BANDS, Move
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.steers import Steer
from ccs_diffusion.fitting.alignment import twin_tokens
from ccs_diffusion.fitting.capture import Capture, Observer, Pass, Trial
from ccs_diffusion.fitting.network import WITH, WITHOUT
from ccs_diffusion.fitting.steps import Step, Task
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.language.decoder import PREDICTED, Decoder
from ccs_diffusion.language.leaning import leans
from ccs_diffusion.language.tokens import Tokens, encode, shared
from ccs_diffusion.templates import Pair

MOST_ROWS, TOKENS = 64, 4096  # of a batch


class TextStep(Step):
    """Predictions are the square roots of the probabilities at the continuation's positions."""

    def _real(self, site: str, z: Tensor, call: Tokens) -> Tensor:
        return call.counted


class TextCapture(Capture):
    checks = 1  # the held-out pairs have no noise, and are one batch

    def __init__(self, decoder: Decoder, seed: int, progress: tqdm | None = None) -> None:
        super().__init__(decoder, decoder.module.device, seed, progress)
        self.decoder, self.modules = decoder, [decoder.module]

    def _batches(self, captions: Sequence[str]) -> Iterator[list[list[int]]]:
        rows = [encode(self.decoder.tokenizer, text) for text in captions]
        size = min(max(TOKENS // max(map(len, rows), default=1) // 2 * 2, 2), MOST_ROWS)
        return map(list, batched(rows, size))

    def calls(self, captions: Sequence[str]) -> Iterator[Tokens]:
        return (Tokens.of(rows, self.device) for rows in self._batches(captions))

    def _paired(self, rows: list[list[int]]) -> Tokens:
        """The continuation is written without the concept, like an edited one. A shared beginning does not count."""
        tails = self.decoder.continued(rows[WITHOUT], PREDICTED, self.generator)
        start = [shared(row, rows[i ^ 1]) for i, row in enumerate(rows)]
        return Tokens.of([row + tails[i // 2] for i, row in enumerate(rows)], self.device, start)

    def show(self, call: Tokens, captions: Sequence[str], observe: Observer | None) -> Pass:
        current = Pass(call, captions, self.decoder.band(call), True, list(range(len(call))))

        def tap(observe: Observer, site: str, seen: Activations) -> Tensor:
            if not seen.output[call.mask.bool()].isfinite().all():
                raise ValueError("The model's activations are not finite. Load it in float32 or bfloat16.")
            observe(site, seen, current)
            return seen.output

        if observe:
            with self.decoder.tapped(call, {site: partial(tap, observe, site) for site in self.decoder.sites}):
                self.decoder.run(call)
        return current

    def run(
        self, captions: Sequence[str], observe: Observer | None = None, *, paired: bool = False
    ) -> Iterator[tuple[Pass, Tensor]]:
        done = 0
        for rows in self._batches(captions):
            call = self._paired(rows) if paired else Tokens.of(rows, self.device)
            yield self.show(call, captions[done : done + len(rows)], observe), call.ids
            done += len(rows)
            self.progress.update(len(rows))

    def leans(self, pairs: Sequence[Pair], survey: Survey) -> dict[str, Tensor]:
        return leans(self.decoder, pairs, survey.fisher)

    def sample(self, site: str, seen: Activations, current: Pass, count: int, paired: bool = False) -> Activations:
        """A row that has fewer tokens repeats them."""
        usable, (rows, length) = self.decoder.usable(site, seen.output, current.call).cpu(), seen.output.shape[:2]
        good = usable & current.call.counted.cpu()
        if paired:
            twins = twin_tokens(current.call.lists(), rows, length)[WITH]
            good[WITH] &= usable[WITHOUT].gather(1, twins)
        order, have = (
            (good * torch.rand(good.shape, generator=self.generator)).argsort(dim=1, descending=True),
            good.sum(1),
        )
        chosen = order.gather(1, torch.arange(min(count, int(have.max()))) % have[:, None].clamp(min=1))
        if paired:
            chosen[WITHOUT] = twins.gather(1, chosen[WITH])
        return seen.at((torch.arange(rows)[:, None], chosen))

    def trial(self, current: Pass, made: Tensor) -> Trial:
        predicted = self.decoder.output(current.call)
        return Trial(current.call.rows(WITH), True, predicted[WITH], predicted[WITHOUT])

    def step(self, task: Task, move: Move, example: tuple[Pass, Tensor], rows: list[int]) -> Step:
        seed, first = int(torch.randint(2**31, (), generator=self.generator)), example[0]
        return TextStep(self.decoder, task, move, first.call.rows(rows), [first.captions[row] for row in rows], seed)

    def means(self, captions: Sequence[str], steers: Mapping[str, Steer]) -> dict[str, Means]:
        """What the closed-form baselines are fitted on: each text's mean token, with the steers in place."""
        means: dict[str, list[Tensor]] = {site: [] for site in self.decoder.sites}

        def observe(site: str, seen: Activations, current: Pass) -> None:
            usable = self.decoder.usable(site, seen.output, current.call)[..., None]
            means[site].append((seen.output.float().where(usable, 0).sum(1) / usable.sum(1).clamp(min=1)).cpu())

        for call in self.calls(captions):
            with self.decoder.tapped(call, self.decoder.taps(call, Move(steers=dict(steers)))):
                self.show(call, (), observe)
        return {site: Means(x := torch.cat(parts), x.mean(0).repeat(BANDS, 1)) for site, parts in means.items()}
