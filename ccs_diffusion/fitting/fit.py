"""Whole fits: the background, the maps, the gate, and what to tell the user about them."""

import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol

from torch import Tensor
from tqdm.auto import tqdm

from ccs_diffusion.baselines import trained
from ccs_diffusion.captions import Captions
from ccs_diffusion.concept import Checks, Concept
from ccs_diffusion.core.gate import Gate
from ccs_diffusion.core.maps import Map, Move
from ccs_diffusion.core.orthogonalise import SCHEMES
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.subspace import Directions, Subspace
from ccs_diffusion.core.token_gate import TokenGate
from ccs_diffusion.core.tokens import Twins
from ccs_diffusion.core.trees import part
from ccs_diffusion.fitting.capture import Capture, Pass, Trial
from ccs_diffusion.fitting.identity import Identity
from ccs_diffusion.fitting.moves import Learned, learn, measured, solve, subspaces
from ccs_diffusion.fitting.prior import train_baseline
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.fitting.sampling import Batch, Sample, split
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.methods import METHODS
from ccs_diffusion.request import Request
from ccs_diffusion.templates import Pair, mentions

WEAK_REACTION, MANY_MISSES, MANY_ALARMS = 0.2, 0.1, 0.1
STORED = 64  # pairs, neighbours' captions and, for training, background captions
ORTHOGONALITY = 0.5
CANDIDATES = 3  # times the rank: how many of a concept's directions orthogonalising may choose among


@dataclass(frozen=True)
class Gating:
    gate: Gate | TokenGate
    hits: float
    false_alarms: float
    keep_false_alarms: dict[str, float]
    left_out: list[str]


def _warnings(
    name: str, pairs: int, reaction: float | None, removal: Learned, gating: Gating | None, least: float
) -> Iterator[str]:
    if pairs < 4:
        yield f"{name!r} has too few pairs to hold any out, so its checks flatter it. Give at least 4; 32 is good."
    if reaction is not None and reaction < WEAK_REACTION:
        yield (
            f"The model barely reacts to {name!r}: it changes the prediction {reaction:.0%} as much as an unrelated "
            "caption does. Check that the model draws it, or use the words that it knows it by."
        )
    elif removal.move.maps and removal.explained < least:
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


class GateFitter(Protocol):
    work: int  # how many captions it counts as

    def observe(self, site: str, seen: Activations, current: Pass) -> None:
        """Is shown the pairs as they run."""

    def result(self, survey: Survey) -> Gating: ...


class Fitter(ABC):
    """Fits concepts on one model and one background. Progress counts captions, and steps of training."""

    least_explained: float  # of the held-out difference, below which the user is warned
    adding_gain = 1.0

    def __init__(self, identity: Identity, background: list[str], recipe: Recipe, progress: bool) -> None:
        self.identity, self.background, self.recipe, self.progress = identity, background, recipe, progress
        self.surveyed = len(background)
        self.size: Any = None  # of the model's input, where the background depends on it
        self.generation: dict[str, Any] = {}

    @abstractmethod
    def plan(self, request: Request) -> Captions: ...

    @abstractmethod
    def capture(self) -> Capture: ...

    @abstractmethod
    def take_survey(self) -> Survey: ...

    @abstractmethod
    def gate_fitter(self, capture: Capture, plan: Captions) -> GateFitter: ...

    @abstractmethod
    def adding(self, batch: Batch, subspace: Subspace, capture: Capture) -> dict[str, Map]:
        """Each site's map that puts the concept in."""

    @abstractmethod
    def closed_form(self, pairs: Sequence[Pair], neutral: list[str]) -> Move:
        """The edit of a baseline that trains nothing."""

    def trainable(
        self, tokens: Mapping[str, Twins[Tensor]], train: Callable[[trained.Trainable], object], capture: Capture
    ) -> trained.Trainable:
        """The untrained edit of a baseline that does."""
        h = {site: t.output for site, t in tokens.items()}
        lineas = self.recipe.method == "lineas"
        return trained.lineas(h) if lineas else trained.loreft(h, self.recipe.rank, capture.generator)

    def sites(self) -> Sequence[str]:
        """Where its edit acts. Naming none means everywhere."""
        return ()

    def removal(self, learned: Move, adding: Move) -> Move:
        """What `remove()` does, given the move that turns the pairs' first side into their second."""
        return learned

    def reaction(self, trials: Sequence[Trial]) -> float | None:
        """See `Checks.reaction`."""
        return None

    def fit(self, requests: Sequence[Request], scheme: str = "joint", weight: float = 0.0) -> list[Concept]:
        method, ours = self.recipe.method, METHODS[self.recipe.method].ours
        if scheme not in SCHEMES:
            raise ValueError(f"`orthogonalise` must be 'joint' or 'gram-schmidt', not {scheme!r}.")
        if not isinstance(weight, int | float) or not 0 <= weight <= 1:
            raise ValueError(f"`orthogonality` must be a number from 0 to 1, not {weight!r}.")
        if method != "ot" and any(request.source for request in requests):
            raise ValueError("`source` and `target` are for method='ot'. Use that, or give `pairs`.")
        if not ours and any(request.replace_with for request in requests):
            raise ValueError(f"The baseline {method!r} only removes. For `replace_with`, use the default method.")
        plans = list(map(self.plan, requests))
        apart = ours and weight > 0 and len(plans) > 1
        title = requests[0].name if len(requests) == 1 else f"{len(requests)} concepts"
        with tqdm(desc=f"Fitting {title}", unit="caption", disable=not self.progress) as self.bar:
            self.bar.reset(total := self.surveyed + sum(self._work(plan, apart) for plan in plans))
            if ours or self.recipe.gate:
                _ = self.survey  # before the pairs' tokens take their share of memory
            self.bar.update(self.surveyed - self.bar.n)
            spans = self._apart(plans, scheme, weight) if apart else [None] * len(plans)
            concepts = [self._fit(*each) for each in zip(requests, plans, spans, strict=True)]
            self.bar.update(total - self.bar.n)
        for concept in concepts if apart else ():
            concept.settings["orthogonalised"] = {
                "scheme": scheme,
                "weight": weight,
                "with": [r.name for r in requests],
            }
        for warning in chain(*(concept.checks.warnings for concept in concepts)):
            warnings.warn(warning, stacklevel=3)
        return concepts

    @cached_property
    def survey(self) -> Survey:
        return self.take_survey()

    def _work(self, plan: Captions, apart: bool) -> int:
        steps = self.recipe.training.steps * bool(self.recipe.losses) * (2 if self.recipe.method == "lofit" else 1)
        gate = self.gate_fitter(self.capture(), plan).work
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
            for batch in Sample(self.capture(), plan.pairs).batches(self.survey):
                top = Directions.of(batch.background.output(batch.differences), CANDIDATES * rank)
                own |= {site: part(top, i) for i, site in enumerate(batch.sites)}
        by_site = {site: SCHEMES[scheme]([own[site] for own in found], rank, weight) for site in self.survey.sites}
        return [{site: spans[i] for site, spans in by_site.items()} for i in range(len(plans))]

    def _fit(self, request: Request, plan: Captions, spans: Mapping[str, Tensor] | None) -> Concept:
        recipe, capture = self.recipe, self.capture()
        kept = list(chain(*plan.keep.values()))[:STORED]
        neutral = kept + [text for text in self.background if not mentions(text, plan.names)][:STORED]
        gate, ours, (fitted, checked) = self.gate_fitter(capture, plan), METHODS[recipe.method].ours, split(plan.pairs)
        moves, shares = {}, dict[str, float]()
        if ours or recipe.losses:
            sample = Sample(capture, plan.pairs, gate.observe if recipe.gate else None, self.sites())
            held_out = sample.trials
            if ours:
                solved = solve(
                    sample, subspaces(sample, self.survey, recipe.rank, spans), recipe.choose_rank, self.adding
                )
                moves["add"], shares = Move(solved.adding, self.adding_gain), solved.shares
                removal = learn(
                    solved, sample, recipe, neutral, Sample(capture, plan.unpaired) if plan.unpaired else None
                )
            else:
                removal = train_baseline(sample, recipe, neutral, partial(self.trainable, capture=capture))
            del sample
        else:
            move, held_out = self.closed_form(fitted, neutral), capture.trials(checked)
            removal = measured(capture.network, move, held_out)
        moves["remove"] = self.removal(removal.move, moves["add"]) if ours else removal.move
        gating = gate.result(self.survey) if recipe.gate else None
        del gate
        if plan.swapped:
            moves["add replacement"] = Move()
            for batch, subspace in subspaces(Sample(capture, plan.swapped), self.survey, recipe.rank):
                moves["add replacement"].maps.update(self.adding(batch, subspace, capture))

        reaction = self.reaction(held_out) if ours or recipe.gate else None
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
            warnings=list(_warnings(request.name, len(plan.pairs), reaction, removal, gating, self.least_explained)),
        )
        model = self.identity.model()
        shared = (self.background, recipe.seed, self.size, model.corners.bfloat16().tolist())
        settings = recipe.describe() | {
            "names": plan.names,
            "keep": request.keep,
            "replace_with": request.replace_with,
            "pairs": len(plan.pairs),
            "background": len(self.background),
            "background_hash": hashlib.sha256(repr(shared).encode()).hexdigest(),
            "generation": self.generation,
        }
        present, absent = map(list, zip(*plan.pairs[:STORED], strict=True))
        captions = {"with": present, "without": absent, "keep": kept}
        return Concept(
            request.name, request.kind, model, settings, moves, gating.gate if gating else None, checks, captions
        )
