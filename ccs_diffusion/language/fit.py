"""What is particular to fitting a concept on a language model."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from ccs_diffusion.baselines.closed import SOLVERS, fit_steers
from ccs_diffusion.captions import Captions, side_by_side
from ccs_diffusion.core.maps import BANDS, Map, Move
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.trees import part
from ccs_diffusion.fitting.fit import Fitter
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.fitting.sampling import Batch
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.language.capture import TextCapture
from ccs_diffusion.language.decoder import PREDICTED, Decoder
from ccs_diffusion.language.gating import TextGateFitter
from ccs_diffusion.language.survey import survey
from ccs_diffusion.language.texts import shipped
from ccs_diffusion.language.tokens import encode
from ccs_diffusion.methods import METHODS
from ccs_diffusion.request import MOST_CAPTIONS, Request, texts
from ccs_diffusion.templates import Pair

TEXT_METHODS = [name for name, m in METHODS.items() if m.ours or name in (*SOLVERS, "lineas", "loreft")]
SUMMED = ("actadd", "caa", "iti-c")  # each site's shift stays in the residual stream, so they share one between them


class TextFitter(Fitter):
    least_explained = 0.0  # most of the difference between two texts' predictions is their wording
    adding_gain = 0.8  # `add()` has no gate, so all text pays for its lean

    def __init__(self, decoder: Decoder, background: Iterable[str] | None, recipe: Recipe, progress: bool) -> None:
        if recipe.method not in TEXT_METHODS:
            raise ValueError(
                f"{recipe.method!r} is for diffusion models. On a language model, use one of {', '.join(TEXT_METHODS)}."
            )
        self.decoder = decoder
        passages = shipped("background") if background is None else texts("background", background, MOST_CAPTIONS)
        passages = [text for text in passages if len(self._ids("`background`", text)) > 1]
        if len(set(passages)) < 2:
            raise ValueError("The background needs at least 2 different texts of several words; 128 is good.")
        super().__init__(decoder.identity, passages, recipe, progress)

    def _ids(self, where: str, text: str) -> list[int]:
        if len(ids := encode(self.decoder.tokenizer, text)) > (limit := self.decoder.context - PREDICTED):
            raise ValueError(f"In {where}, {text!r:.200} has {len(ids)} tokens, past the limit of {limit}. Shorten it.")
        return ids

    def plan(self, request: Request) -> Captions:
        unpaired = side_by_side(request.source, request.target)
        for present, absent in chain(request.pairs, unpaired):
            if (ids := self._ids("a pair", present)) == self._ids("a pair", absent):
                raise ValueError(
                    f"{present!r} and {absent!r} are identical to this model's tokenizer. Reword the pair."
                )
            if len(ids) < 2:
                raise ValueError(f"{present!r} is one token, and a text's first token is never read. Write a sentence.")
        pairs, unpaired = (random.Random(self.recipe.seed).sample(x, len(x)) for x in (request.pairs, unpaired))
        return Captions(pairs or unpaired, {}, [], [], unpaired)

    def capture(self) -> TextCapture:
        return TextCapture(self.decoder, self.recipe.seed + 1, self.bar)

    def take_survey(self) -> Survey:
        return survey(self.decoder, self.background, self.recipe.seed, self.bar)

    def gate_fitter(self, capture: Any, plan: Captions) -> TextGateFitter:
        return TextGateFitter(capture, plan.pairs)

    def adding(self, batch: Batch, subspace: Subspace, capture: Any) -> dict[str, Map]:
        lean = batch.lean @ subspace.read
        maps = Map(subspace, "output", torch.zeros_like(subspace.read), lean.repeat(1, BANDS, 1))
        return {site: part(maps, i).rounded() for i, site in enumerate(batch.sites)}

    def removal(self, learned: Move, adding: Move) -> Move:
        """A model that has not yet shown the concept may still go on to, so the removal also leans away from it."""
        maps = {
            site: replace(g, offset=g.offset - adding.maps[site].offset[:, : g.offset.shape[1]] / learned.gain)
            for site, g in learned.maps.items()
        }
        return Move(maps, learned.gain)

    def closed_form(self, pairs: Sequence[Pair], neutral: list[str]) -> Move:
        steers = fit_steers(self.recipe.method, self.capture().means, pairs, lambda s: self.survey.sites[s].output)
        return Move(steers=steers, gain=1 / len(steers) if self.recipe.method in SUMMED else 1.0)
