"""The supplied losses. Each is about 1 for no edit at all, so that weights between them mean something."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion.core.transport import wasserstein
from ccs_diffusion.fitting.steps import Step

type Loss = Callable[[Any], Tensor]  # of a Step
type LossSpec = str | Loss | Mapping[Any, float]


def counterfactual(step: Step) -> Tensor:
    """The mean of each pair's distance. Squared, a few pairs at a fork in the layout would decide every step."""
    squared = (step.prediction - step.counterfactual).square().flatten(1).mean(1) / step.task.difference
    return (squared + 1e-8).sqrt().mean()


def esd(step: Step) -> Tensor:
    """ESD's erasing loss (Gandikota et al., arXiv:2303.07345), with negative guidance 1."""
    return (step.prediction - (2 * step.counterfactual - step.unedited)).square().mean() / step.task.difference / 4


def drift(step: Step) -> Tensor:
    return step.drift.square().mean() / step.task.difference


def transport(step: Step) -> Tensor:
    return torch.stack([wasserstein(*sides).sum() for sides in step.coordinates.values()]).sum() / step.task.energy


def weighted(spec: LossSpec, more: Mapping[str, Loss]) -> dict[Loss, float]:
    """Each loss of `loss=` with its weight. `more` are those that only this kind of model has."""
    named: dict[str, Loss] = {f.__name__: f for f in (counterfactual, drift, transport, esd)} | dict(more)
    terms = list(spec.items()) if isinstance(spec, Mapping) else [(spec, 1.0)]
    for loss, weight in terms or [(spec, 1.0)]:
        if not (loss in named if isinstance(loss, str) else callable(loss)):
            raise ValueError(
                f"{loss!r:.80} is not a loss. Give one of {', '.join(named)}, a function of the step, or a "
                "dictionary from those to weights."
            )
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise ValueError(f"The weight of the loss {loss!r} must be a finite number, not {weight!r}.")
    return {named[loss] if isinstance(loss, str) else loss: weight for loss, weight in terms}


def total(losses: Mapping[Loss, float], step: Step) -> Tensor:
    values = [loss(step) for loss in losses]
    for value in values:
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise TypeError(f"A loss must return a tensor with one element, not {value!r:.80}. Take its mean.")
    device = step.device
    return torch.stack([w * x.reshape(()).to(device) for w, x in zip(losses.values(), values, strict=True)]).sum()
