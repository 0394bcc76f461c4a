"""What is particular to fitting a concept on a diffusion model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ccs_diffusion.baselines import trained
from ccs_diffusion.baselines.closed import SOLVERS, fit_steers
from ccs_diffusion.captions import Captions, Planner
from ccs_diffusion.core.adding import fit_adding
from ccs_diffusion.core.maps import Map, Move
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.tokens import Twins
from ccs_diffusion.diffusion.calls import INPUT
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.diffusion.collecting import fit_uce, generated_means
from ccs_diffusion.diffusion.gating import GateFitter
from ccs_diffusion.diffusion.identity import identity
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.diffusion.processors import has_projection
from ccs_diffusion.diffusion.survey import survey
from ccs_diffusion.fitting.calibration import difference
from ccs_diffusion.fitting.capture import Trial
from ccs_diffusion.fitting.fit import Fitter
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.fitting.sampling import Batch
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.methods import METHODS
from ccs_diffusion.request import Request
from ccs_diffusion.templates import Pair

TRAINED_ROUNDS = 7  # of the shipped frames: training overfits one round's pairs


class PictureFitter(Fitter):
    least_explained = 0.25

    def __init__(self, probe: Probe, background: Iterable[str] | None, recipe: Recipe, progress: bool) -> None:
        self.probe, self.planner = probe, Planner(probe.tokens, recipe.seed)
        background, self.placebos = self.planner.generic(background)
        super().__init__(identity(probe.pipe, probe.family), background, recipe, progress)
        self.surveyed += len(self.placebos)
        self.size = probe.first.latents.shape[1:]
        self.generation = {k: v for k, v in probe.generation.items() if isinstance(v, bool | int | float | str)}

    def plan(self, request: Request) -> Captions:
        return self.planner.plan(request, TRAINED_ROUNDS if self.recipe.losses else 1)

    def capture(self) -> Capture:
        return Capture(self.probe, self.recipe.seed + 1, self.bar)

    def take_survey(self) -> Survey:
        return survey(self.probe, self.background, self.placebos, self.recipe.seed, self.bar)

    def gate_fitter(self, capture: Any, plan: Captions) -> GateFitter:
        return GateFitter(capture, plan, self.background + self.placebos)

    def sites(self) -> list[str]:
        return [site for site in self.probe.denoiser.sites if METHODS[self.recipe.method].ours or site != INPUT]

    def adding(self, batch: Batch, subspace: Subspace, capture: Any) -> dict[str, Map]:
        """The text as it enters has no token for a concept that it does not name."""
        if batch.sites == (INPUT,):
            return {}
        maps = fit_adding(batch.fitted, batch.checked, subspace, capture.generator)
        return {site: g for site, g in zip(batch.sites, maps, strict=True) if site != INPUT}

    def reaction(self, trials: Sequence[Trial]) -> float:
        moved = float(difference([trial for trial in trials if trial.first]).square().mean())
        return math.sqrt(moved / self.survey.spread) if self.survey.spread else 0.0

    def closed_form(self, pairs: Sequence[Pair], neutral: list[str]) -> Move:
        if self.recipe.method not in SOLVERS:
            return Move(weights=fit_uce(self.probe, pairs, neutral))
        collect = partial(generated_means, self.probe, self.recipe.seed)
        return Move(steers=fit_steers(self.recipe.method, collect, pairs, lambda s: self.survey.sites[s].output))

    def trainable(
        self, tokens: Mapping[str, Twins[Tensor]], train: Callable[[trained.Trainable], object], capture: Any
    ) -> trained.Trainable:
        method, denoiser = self.recipe.method, self.probe.denoiser
        if method in ("lineas", "loreft"):
            return super().trainable(tokens, train, capture)
        own = denoiser.weights.own
        if method == "lofit":
            attentions = {s: a for s, a in denoiser.attentions.items() if has_projection(a)}
            projections = {s: (name := f"{s}.to_out.0.weight", own[name], a.heads) for s, a in attentions.items()}
            return trained.lofit(projections, {site: t.heads for site, t in tokens.items()}, train)
        if method == "lora":
            inside = tuple(f"{name}." for name in denoiser.attentions)
            matrices = {k: W for k, W in own.items() if k.startswith(inside) and W.ndim == 2}
            return trained.lora(matrices, self.recipe.rank, capture.generator)
        if not (chosen := {k: W for k, W in own.items() if method == "finetune" or k.endswith(".bias")}):
            raise ValueError("This model has no biases for BitFit to train. Use method='lora'.")
        return trained.weights(chosen)
