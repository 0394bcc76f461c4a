"""Runs a concept's pairs, and keeps what fitting needs: a bounded sample of tokens, and passes to run again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain

import torch
from torch import Tensor

from ccs_diffusion.core.background import Background
from ccs_diffusion.core.moments import solver
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.tokens import Packed, Twins, twins, unpacked
from ccs_diffusion.core.trees import stacked
from ccs_diffusion.fitting.capture import Capture, Observer, Pass, Trial
from ccs_diffusion.fitting.network import WITH, WITHOUT
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.templates import Pair

HELD_OUT = 8  # pairs, at most
PLENTY, MOST_HELD_OUT = 64, 32  # but more from plenty: a loss on eight pairs is mostly that of the hardest one
TOKENS, HELD_OUT_TOKENS = 2048, 512  # per site, however many pairs there are
SOLVED = 2**23  # numbers of one kind that are solved as one batch, or 1% of the model's weights if that is more
EXAMPLES = 128  # the most pairs that are kept to train on


@dataclass(frozen=True)
class Batch:
    """Sites of one shape, stacked."""

    sites: tuple[str, ...]
    fitted: Twins[Tensor]
    checked: Twins[Tensor]
    background: Background
    lean: Tensor  # [sites, 0 or 1, d]: see `Capture.leans`

    @property
    def differences(self) -> Tensor:
        """What subspaces are found from: the pairs' δ, and a lean that weighs as much as all of them."""
        if not self.lean.numel():
            return self.fitted.delta
        delta, lean = (self.background.output(x).norm(dim=(1, 2), keepdim=True) for x in (self.fitted.delta, self.lean))
        return torch.cat([self.fitted.delta, (self.lean * delta / lean).nan_to_num()], dim=1)


def split(pairs: Sequence[Pair]) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """Pairs to fit and pairs to check on. Fewer than four have none to spare, and serve as both."""
    held_out = min(len(pairs) // 4, HELD_OUT if len(pairs) < PLENTY else MOST_HELD_OUT)
    return pairs[held_out:], pairs[:held_out] or pairs


class Sample:
    def __init__(
        self, capture: Capture, pairs: Sequence[Pair], also: Observer | None = None, sites: Sequence[str] = ()
    ) -> None:
        self.capture, self.also, self.sites = capture, also, sites or capture.network.sites
        self.pairs, self.trials = pairs, list[Trial]()
        self.examples: tuple[list[tuple[Pass, Tensor]], ...] = ([], [])  # first passes: to fit, and held out
        fitted, checked = split(pairs)
        self.checked = self._run(checked, HELD_OUT_TOKENS, held_out=True)
        self.fitted = self._run(fitted, TOKENS, held_out=False)

    def _run(self, pairs: Sequence[Pair], budget: int, held_out: bool) -> dict[str, list[Twins[Packed]]]:
        tokens: dict[str, list[Twins[Packed]]] = {site: [] for site in self.sites}
        keep, examples = max(budget // (2 * len(pairs)), 1), self.examples[held_out]

        def observe(site: str, seen: Activations, current: Pass) -> None:
            if site in tokens:
                some = self.capture.sample(site, seen, current, keep, paired=True)
                tokens[site].append(twins(some.at(WITH), some.at(WITHOUT), current.band[WITH], keep))
            if self.also:
                self.also(site, seen, current)

        for current, made in self.capture.run(list(chain(*pairs)), observe, paired=True):
            if held_out:
                self.trials.append(self.capture.trial(current, made))
            if current.first and sum(len(x) for _, x in examples) < 2 * EXAMPLES:
                examples.append((current, made))
        return tokens

    def batches(self, survey: Survey) -> Iterator[Batch]:
        device, leans = solver(self.capture.device), self.capture.leans(self.pairs, survey)
        most = max(SOLVED, sum(p.numel() for p in self.capture.network.module.parameters()) // 100)
        groups: dict[tuple[int, ...], list[str]] = {}
        for site, parts in self.fitted.items():
            counts = (sum(len(t.band) for t in x) for x in (parts, self.checked[site], [survey.sites[site]]))
            widths = (x.mean.shape[1] for x in (parts[0].inputs, parts[0].heads, parts[0].output))
            groups.setdefault((*counts, *widths), []).append(site)
        for (count, *_, width), group in groups.items():
            for sites in batched(group, max(most // (width * max(count, width)), 1)):
                sides = ([unpacked(side[site], device) for site in sites] for side in (self.fitted, self.checked))
                fitted, checked = (stacked(side, device) for side in sides)
                lean = torch.stack([leans.get(site, torch.zeros(0, width)) for site in sites]).to(device)
                yield Batch(sites, fitted, checked, stacked([survey.sites[site] for site in sites], device), lean)
