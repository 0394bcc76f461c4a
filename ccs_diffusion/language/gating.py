"""Fits a concept's gate on both sides of its pairs and their continuations: it marks where the concept is at stake."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.token_gate import ALONE, TokenGate, discriminant
from ccs_diffusion.fitting.alignment import twin_tokens
from ccs_diffusion.fitting.capture import Pass
from ccs_diffusion.fitting.fit import Gating
from ccs_diffusion.fitting.sampling import split
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.language.capture import TextCapture
from ccs_diffusion.language.tokens import Tokens
from ccs_diffusion.templates import Pair

PAIRS, TOKENS = 64, 64  # the most that the gate learns from, and the most of each text
ROUNDS, CONTINUATIONS = 3, 96  # the most of a pair, and in all. With one of each, a gate varies much with the seed


def parting(call: Tokens) -> Tensor:
    """[rows, length], for rows in twos: the tokens that both texts have, before one that the other lacks."""
    ids, twins = call.ids.cpu(), twin_tokens(call.lists(), *call.ids.shape)
    alike = (ids == ids[torch.arange(len(ids)) ^ 1].gather(1, twins)) | ~call.mask.bool().cpu()
    return alike & ~torch.cat([alike[:, 1:], alike[:, -1:]], dim=1)


class TextGateFitter:
    def __init__(self, capture: TextCapture, pairs: Sequence[Pair]) -> None:
        self.capture, self.pairs = capture, list(pairs[:PAIRS])
        self.again = list(chain(*(self.pairs * ROUNDS)[len(self.pairs) : CONTINUATIONS]))
        self.texts, self.work = dict.fromkeys(chain(*self.pairs)), len(self.again)
        # By site and text, for each continuation: the tokens, and which of them are parting.
        self.tokens = {site: defaultdict[str, list[tuple[Tensor, Tensor]]](list) for site in capture.decoder.sites}

    def observe(self, site: str, seen: Activations, current: Pass) -> None:
        if self.texts.keys().isdisjoint(current.captions):
            return
        usable = self.capture.decoder.usable(site, seen.output, current.call).cpu()
        both = seen.output.float().cpu(), parting(current.call)
        for row, text in enumerate(current.captions):
            if text in self.texts:
                h, parts = (x[row, usable[row]][-TOKENS:].clone() for x in both)
                self.tokens[site][text].append((h, parts))

    def _gate(self, pairs: Sequence[Pair], survey: Survey) -> TokenGate:
        found = {
            site: discriminant(torch.cat(h), torch.cat(parts), survey.sites[site].output)
            for site, own in self.tokens.items()
            for h, parts in [zip(*(x for text in dict.fromkeys(chain(*pairs)) for x in own[text]), strict=True)]
        }
        return TokenGate({site: w for site, (w, _) in found.items()}, {site: b for site, (_, b) in found.items()})

    def result(self, survey: Survey) -> Gating:
        """A held-out text is a hit if the gate is half open at one of its tokens. False alarms count lone tokens."""
        lacking = [] if any(self.tokens.values()) else list(chain(*self.pairs))  # a closed form runs no pairs
        for _ in self.capture.run(lacking + self.again, self.observe, paired=True):
            pass
        fitted, checked = split(self.pairs)
        gate = self._gate(fitted, survey)
        widest = [gate(s, h).gt(0.5).any() for s, own in self.tokens.items() for x, _ in checked for h, _ in own[x]]
        neutral = [gate(site, x.neutral["output"].unpack("cpu"), ALONE) > 0.5 for site, x in survey.sites.items()]
        hits, alarms = (float(x.float().mean()) for x in (torch.tensor(widest), torch.cat(neutral)))
        return Gating(self._gate(self.pairs, survey), hits, alarms, {}, [])
