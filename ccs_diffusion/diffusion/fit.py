"""Whole fits: the background, the maps, the gate, and what to tell the user about them."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from torch import Tensor
from tqdm.auto import tqdm

from ccs_diffusion.captions import Captions, Planner
from ccs_diffusion.concept import Checks, Concept
from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.orthogonalise import SCHEMES
from ccs_diffusion.core.subspace import Directions
from ccs_diffusion.core.trees import part
from ccs_diffusion.diffusion.calibration import difference
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.diffusion.gating import GateFitter, Gating
from ccs_diffusion.diffusion.identity import identify
from ccs_diffusion.diffusion.moves import Learned, learn, measured, solve
from ccs_diffusion.diffusion.prior import closed_form, train_baseline
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.diffusion.recipe import Recipe
from ccs_diffusion.diffusion.sampling import Sample, split, trials
from ccs_diffusion.diffusion.survey import Survey, survey
from ccs_diffusion.methods import METHODS
from ccs_diffusion.request import Request
from ccs_diffusion.templates import Pair, mentions

WEAK_REACTION, WEAK_EDIT, MANY_MISSES, MANY_ALARMS = 0.2, 0.25, 0.1, 0.1
STORED = 64  # pairs, neighbours' captions and, for training, background captions
TRAINED_ROUNDS = 3  # of the shipped frames: training overfits one round's pairs
CANDIDATES = 3  # times the rank: how many of a concept's directions orthogonalising may choose among


def _warnings(name: str, pairs: int, reaction: float | None, removal: Learned, gating: Gating | None) -> Iterator[str]:
    if pairs < 4:
        yield f"{name!r} has too few pairs to hold any out, so its checks flatter it. Give at least 4; 32 is good."
    if reaction is not None and reaction < WEAK_REACTION:
        yield (
            f"The model barely reacts to {name!r}: it changes the prediction {reaction:.0%} as much as an unrelated "
            "caption does. Check that the model draws it, or use the words that it knows it by."
        )
    elif removal.move.maps and removal.explained < WEAK_EDIT:
        yield (
            f"The edit for {name!r} explains only {removal.explained:.0%} of the difference on held-out pairs, so the "
            "concept may remain. Give more pairs that differ only in the concept, or raise `rank`."
        )
    if (before := removal.losses[0]) is not None and (after := removal.losses[1]) is not None and after > before:
        yield (
            f"Training raised the held-out loss for {name!r} from {before:.3g} to {after:.3g}. Lower `learning_rate`, "
            "or give more pairs."
        )
    if gating is None:
        return
    if gating.hits < 1 - MANY_MISSES or gating.false_alarms > MANY_ALARMS:
        yield (
            f"The gate for {name!r} is unreliable: it opens on {gating.hits:.0%} of captions with the concept and "
            f"{gating.false_alarms:.0%} of neutral ones. Check that every pair and alias really shows the concept."
        )
    for neighbour, share in gating.keep_false_alarms.items():
        if share > MANY_ALARMS:
            yield (
                f"The model cannot tell {name!r} from {neighbour!r}: the gate opens on {share:.0%} of captions with "
                f"{neighbour!r}, and those pictures will be edited too. Give pairs that contrast the two."
            )


def _rows(pairs: Sequence[Pair]) -> int:
    return 2 * sum(map(len, split(pairs)))


class Fitter:
    """Fits concepts on one model and one background. Progress counts captions, and steps of training."""

    def __init__(self, probe: Probe, background: Iterable[str] | None, recipe: Recipe, progress: bool) -> None:
        self.probe, self.recipe, self.progress = probe, recipe, progress
        self.planner = Planner(probe.tokens, recipe.seed)
        self.background, self.placebos = self.planner.generic(background)

    def fit(self, requests: Sequence[Request], scheme: str = "joint", weight: float = 0.0) -> list[Concept]:
        method, ours = self.recipe.method, METHODS[self.recipe.method].ours
        if method != "ot" and any(request.source for request in requests):
            raise ValueError("`source` and `target` are for method='ot'. Use that, or give `pairs`.")
        if not ours and any(request.replace_with for request in requests):
            raise ValueError(f"The baseline {method!r} only removes. For `replace_with`, use the default method.")
        plans = [self.planner.plan(request, TRAINED_ROUNDS if self.recipe.losses else 1) for request in requests]
        apart = ours and weight > 0 and len(plans) > 1
        total = len(self.background) + len(self.placebos) + sum(self._work(plan, apart) for plan in plans)
        title = requests[0].name if len(requests) == 1 else f"{len(requests)} concepts"
        with tqdm(total=total, desc=f"Fitting {title}", unit="caption", disable=not self.progress) as self.bar:
            if ours or self.recipe.gate:
                _ = self.survey  # before the pairs' tokens take their share of memory
            spans = self._apart(plans, scheme, weight) if apart else [None] * len(plans)
            concepts = [self._fit(*each) for each in zip(requests, plans, spans, strict=True)]
            self.bar.update(total - self.bar.n)
        for concept in concepts if apart else ():
            concept.settings["orthogonalised"] = {
                "scheme": scheme,
                "weight": weight,
                "with": [r.name for r in requests],
            }
        return concepts

    @cached_property
    def survey(self) -> Survey:
        return survey(self.probe, self.background, self.placebos, self.recipe.seed, self.bar)

    def _capture(self) -> Capture:
        return Capture(self.probe, self.recipe.seed + 1, self.bar)

    def _work(self, plan: Captions, apart: bool) -> int:
        steps = self.recipe.training.steps * bool(self.recipe.losses) * (2 if self.recipe.method == "lofit" else 1)
        gate = len(GateFitter(Capture(self.probe, 0), plan).has_concept)
        return (1 + apart) * _rows(plan.pairs) + _rows(plan.swapped) + _rows(plan.unpaired) + gate + steps

    def _apart(self, plans: Sequence[Captions], scheme: str, weight: float) -> Sequence[dict[str, Tensor] | None]:
        """Each concept's whitened directions by site. The pairs are run again later, so memory holds one sample."""
        rank, found = self.recipe.rank, list[dict[str, Directions]]()
        narrowest = min(len(background.output.root) for background in self.survey.sites.values())
        if weight == 1 and rank * len(plans) > narrowest:
            raise ValueError(
                f"{len(plans)} subspaces of rank {rank} cannot be strictly orthogonal at a site of width {narrowest}. "
                "Lower `rank` or `orthogonality`."
            )
        for plan in plans:
            found.append(own := dict[str, Directions]())
            for batch in Sample(self._capture(), plan.pairs).batches(self.survey):
                top = Directions.of(batch.background.output(batch.fitted.delta), CANDIDATES * rank)
                own |= {site: part(top, i) for i, site in enumerate(batch.sites)}
        by_site = {site: SCHEMES[scheme]([own[site] for own in found], rank, weight) for site in self.survey.sites}
        return [{site: spans[i] for site, spans in by_site.items()} for i in range(len(plans))]

    def _fit(self, request: Request, plan: Captions, spans: Mapping[str, Tensor] | None) -> Concept:
        recipe, capture = self.recipe, self._capture()
        kept = list(chain(*plan.keep.values()))[:STORED]
        neutral = kept + [text for text in self.background if not mentions(text, plan.names)][:STORED]
        gate, ours, (fitted, checked) = GateFitter(capture, plan), METHODS[recipe.method].ours, split(plan.pairs)
        moves, shares = {}, dict[str, float]()
        if ours or recipe.losses:
            sample = Sample(capture, plan.pairs, gate.observe if recipe.gate else None)
            held_out = sample.trials
            if ours:
                solved = solve(sample, self.survey, recipe, spans)
                moves["add"], shares = Move(solved.adding), solved.shares
                removal = learn(
                    solved, sample, recipe, neutral, Sample(capture, plan.unpaired) if plan.unpaired else None
                )
            else:
                removal = train_baseline(sample, recipe, neutral)
            del sample
        else:
            move, held_out = (
                closed_form(capture, recipe, fitted, neutral, lambda: self.survey),
                trials(capture, checked),
            )
            removal = measured(capture.denoiser, move, held_out)
        moves["remove"] = removal.move
        gating = gate.result(self.survey, self.background + self.placebos) if recipe.gate else None
        del gate
        if plan.swapped:
            moves["add replacement"] = Move(solve(Sample(capture, plan.swapped), self.survey, recipe, None).adding)

        moved, reaction = float(difference([trial for trial in held_out if trial.first]).square().mean()), None
        if ours or recipe.gate:
            reaction = math.sqrt(moved / self.survey.spread) if self.survey.spread else 0.0
        checks = Checks(
            held_out_pairs=len(plan.pairs) - len(fitted),
            explained=removal.explained,
            explained_by_site=shares,
            reaction=reaction,
            gate_hits=gating.hits if gating else None,
            false_alarms=gating.false_alarms if gating else None,
            keep_false_alarms=gating.keep_false_alarms if gating else {},
            left_out=gating.left_out if gating else [],
            loss_before=removal.losses[0],
            loss_after=removal.losses[1],
            warnings=list(_warnings(request.name, len(plan.pairs), reaction, removal, gating)),
        )
        model = identify(self.probe.pipe, self.probe.family)
        shared = (self.background, recipe.seed, self.probe.first.latents.shape[1:], model.corners.bfloat16().tolist())
        settings = recipe.describe() | {
            "names": plan.names,
            "keep": request.keep,
            "replace_with": request.replace_with,
            "pairs": len(plan.pairs),
            "background": len(self.background),
            "background_hash": hashlib.sha256(repr(shared).encode()).hexdigest(),
            "generation": {k: v for k, v in self.probe.generation.items() if isinstance(v, bool | int | float | str)},
        }
        present, absent = map(list, zip(*plan.pairs[:STORED], strict=True))
        captions = {"with": present, "without": absent, "keep": kept}
        return Concept(
            request.name, request.kind, model, settings, moves, gating.gate if gating else None, checks, captions
        )
