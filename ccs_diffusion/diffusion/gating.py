"""Fits a concept's gate on first denoiser passes, as generation will see them."""

from itertools import chain

import torch

from ccs_diffusion.captions import PER_NAME, Captions
from ccs_diffusion.core.gate import fit_gate
from ccs_diffusion.core.moments import solver
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.tokens import Packed
from ccs_diffusion.core.trees import map_tensors
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.fitting.capture import Pass
from ccs_diffusion.fitting.fit import Gating
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.templates import KINDS, mentions, templates

PAIRS = 48  # the most that the gate learns from, and PER_NAME more for each of the concept's names


class GateFitter:
    """Watches the pairs go by for the rows that run freely, and then runs only what it still lacks."""

    def __init__(self, capture: Capture, captions: Captions, generic: list[str]) -> None:
        """`generic` is the background, followed by the placebos."""
        self.capture, self.captions, self.generic = capture, captions, generic
        most = PAIRS + PER_NAME * len(captions.names)
        present, absent = zip(*captions.pairs[:most], *captions.unpaired[:most], strict=True)
        self.has_concept = dict.fromkeys(chain(absent, *captions.keep.values()), False) | dict.fromkeys(present, True)
        self.work, self.seen = len(self.has_concept), list[str]()
        self.paired: list[Pass] = []  # whose followers need no second encoding
        self.looks: dict[str, list[Packed]] = {site: [] for site in capture.gate_sites}

    def observe(self, site: str, seen: Activations, current: Pass) -> None:
        if current.first and site in self.looks:
            wanted = [i for i, row in enumerate(current.free) if current.captions[row] in self.has_concept]
            self.looks[site].append(map_tensors(lambda x: x[wanted], self.capture.looks(site, seen, current)))
            if site == self.capture.gate_sites[0]:
                self.seen += [current.captions[current.free[i]] for i in wanted]
                self.paired += [current] * bool(self._lacking(current))

    def _lacking(self, current: Pass) -> list[int]:
        rows = {text: row for row, text in enumerate(current.captions) if text in self.has_concept}
        return [row for text, row in rows.items() if text not in self.seen]

    def result(self, survey: Survey) -> Gating:
        for current in self.paired:
            if rows := self._lacking(current):
                self.capture.shown(current.freely(rows), self.observe)
        lacking = [text for text in self.has_concept if text not in self.seen]
        self.capture.progress.update(len(self.has_concept) - len(lacking))
        for _ in self.capture.run(lacking, self.observe, passes=1):
            pass
        shared, names = [self.generic[i] for i in survey.looked_at], self.captions.names
        texts = [*shared, *self.seen]
        # A placebo such as "apple" is no neutral stand-in for "red apple".
        parts = [word for kind in KINDS for word in templates(kind)["placebos"] if mentions(" / ".join(names), [word])]
        concept = torch.tensor([False] * len(shared) + [self.has_concept[text] for text in self.seen])
        is_generic = torch.arange(len(texts)) < len(shared)
        named = torch.tensor([self.has_concept.get(text) or mentions(text, names + parts) for text in texts])
        looks = {site: survey.looks[site] + own for site, own in self.looks.items()}
        neighbours = {text: i for i, own in enumerate(self.captions.keep.values(), 2) for text in own}
        group = torch.tensor([0] * len(shared) + [neighbours.get(text, 1) for text in self.seen])
        gate, used, opened = fit_gate(looks, concept, group, ~(is_generic & named), solver(self.capture.device))

        def share(among: torch.Tensor) -> float:
            return float(opened[among].float().mean().nan_to_num())

        keep = {name: torch.tensor([text in own for text in texts]) for name, own in self.captions.keep.items()}
        return Gating(
            gate,
            hits=share(concept),
            false_alarms=share(used & ~concept),
            keep_false_alarms={name: share(own & used) for name, own in keep.items()},
            left_out=[text for text, kept in zip(texts, used, strict=True) if not kept],
        )
