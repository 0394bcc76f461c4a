"""From a sample of pairs to the move that turns their first side into their second, by any of the methods."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ccs_diffusion.core.adapter import Adapter, Adapters
from ccs_diffusion.core.maps import Map, Move
from ccs_diffusion.core.paired import fit_paired
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.tokens import unpacked
from ccs_diffusion.core.transport import TOWARDS_IDENTITY, fit_transport
from ccs_diffusion.fitting.calibration import calibrate, change, difference, explained
from ccs_diffusion.fitting.capture import Trial
from ccs_diffusion.fitting.network import Network
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.fitting.sampling import Batch, Sample
from ccs_diffusion.fitting.steps import Step
from ccs_diffusion.fitting.survey import Survey
from ccs_diffusion.fitting.tuning import task_of, tune


@dataclass
class Solved:
    """The closed forms, by site."""

    maps: dict[str, Map] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    adding: dict[str, Map] = field(default_factory=dict)
    bases: dict[str, Tensor] = field(default_factory=dict)  # what each map reads among


@dataclass(frozen=True)
class Learned:
    move: Move
    explained: float
    losses: tuple[float, float] | tuple[None, None] = (None, None)  # on held-out pairs, before and after training


def measured(
    network: Network, move: Move, trials: Sequence[Trial], losses: tuple[float, float] | None = None
) -> Learned:
    return Learned(move, explained(change(network, move, trials), difference(trials)), losses or (None, None))


def subspaces(
    sample: Sample, survey: Survey, rank: int, spans: Mapping[str, Tensor] | None = None
) -> Iterator[tuple[Batch, Subspace]]:
    """`spans` are whitened directions that they must lie in."""
    for batch in sample.batches(survey):
        span = torch.stack([spans[site] for site in batch.sites]).to(batch.fitted.delta) if spans else None
        yield batch, Subspace.fit(batch.background.output, batch.differences, rank, span)


def solve(
    sample: Sample, found: Iterable[tuple[Batch, Subspace]], choose_rank: bool, adding: Callable[..., dict[str, Map]]
) -> Solved:
    solved = Solved()
    for batch, subspace in found:
        results = fit_paired(batch.fitted, batch.checked, batch.background, subspace, choose_rank)
        for site, result in zip(batch.sites, results, strict=True):
            solved.maps[site], solved.shares[site], solved.bases[site] = result
        solved.adding |= adding(batch, subspace, sample.capture)
    for by_site in vars(solved).values():  # back in the model's order
        by_site.update({site: by_site.pop(site) for site in sample.fitted if site in by_site})
    return solved


def _away_from_identity(adapters: Mapping[str, Adapter], step: Step) -> Tensor:
    """Σ ‖A - I‖² of diagonal maps, which read R (A - I)."""
    maps = [adapter() for adapter in adapters.values()]
    return torch.cat([g.read.square().sum(0) / g.subspace.read.square().sum(0) for g in maps]).sum() / step.task.energy


def learn(
    solved: Solved, sample: Sample, recipe: Recipe, neutral: list[str], unpaired: Sample | None = None
) -> Learned:
    """Calibrate the default map, or train the recipe's from its closed form: on `unpaired`, if that is given."""
    network, trained_on = sample.capture.network, unpaired or sample
    shares = network.shares()

    def shared(site: str, g: Map) -> Map:
        mean = sample.fitted[site][0].of(g.source)[0].mean
        return g.times(shares[site]).rounded_about(mean) if site in shares else g

    maps = {site: shared(site, g) for site, g in solved.maps.items()}
    if not recipe.losses:
        return Learned(*calibrate(network, maps, sample.trials))

    adapters, energy = {}, 0.0
    for site, g in maps.items():
        t = unpacked(trained_on.fitted[site], "cpu")
        if recipe.method == "ot":
            g = shared(site, fit_transport(t.output + t.delta, t.output, g.subspace))
            adapters[site] = Adapter(g, g.subspace.read, t.output + t.delta, t.delta, "diagonal")
        else:
            form = "free" if recipe.training.free else "full"
            adapters[site] = Adapter(g, solved.bases[site], torch.add(*t.of(g.source)), t.delta, form)
        energy += float((t.delta @ g.subspace.read).square().mean(0).sum())

    start = {site: adapter.start for site, adapter in adapters.items()}
    gain = 1.0 if recipe.method == "ot" else calibrate(network, start, sample.trials)[0].gain
    task = task_of(sample, energy, neutral)
    penalty = {partial(_away_from_identity, adapters): TOWARDS_IDENTITY} if recipe.method == "ot" else {}
    model = Adapters(adapters, gain)
    losses = tune(task, model, trained_on, recipe.losses | penalty, recipe.training, recipe.seed)
    return measured(network, model.result(), sample.trials, losses)
