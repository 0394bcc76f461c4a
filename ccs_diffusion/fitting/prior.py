"""Trains a baseline, on the sample and the loop that our own methods use."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ccs_diffusion.baselines.trained import LASSO, Trainable
from ccs_diffusion.core.tokens import Twins, unpacked
from ccs_diffusion.core.trees import map_tensors
from ccs_diffusion.fitting.losses import Loss
from ccs_diffusion.fitting.moves import Learned, measured
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.fitting.sampling import Sample
from ccs_diffusion.fitting.tuning import task_of, tune

type Start = Callable[[Mapping[str, Twins[Tensor]], Callable[[Trainable], object]], Trainable]


def train_baseline(sample: Sample, recipe: Recipe, neutral: list[str], start: Start) -> Learned:
    """`start` is given each site's tokens and a function that trains, and returns the untrained edit."""
    tokens = {site: unpacked(parts, "cpu") for site, parts in sample.fitted.items()}
    task = task_of(sample, sum(float(t.delta.mean(0).square().sum()) for t in tokens.values()), neutral)

    def train(model: Trainable) -> tuple[float, float]:
        penalty: dict[Loss, float] = {lambda _: model.lasso() / task.energy: LASSO} if recipe.method == "lineas" else {}
        return tune(task, model, sample, recipe.losses | penalty, recipe.training, recipe.seed)

    losses = train(model := start(tokens, train))
    move = map_tensors(lambda x: x.detach().float().cpu().contiguous().clone(), model())
    return measured(sample.capture.network, move, sample.trials, losses)
