"""Trains a concept's maps through the frozen model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.training import Training, train
from ccs_diffusion.core.weights import constant
from ccs_diffusion.fitting.calibration import difference
from ccs_diffusion.fitting.capture import Capture, Pass
from ccs_diffusion.fitting.losses import Loss, total
from ccs_diffusion.fitting.sampling import Sample
from ccs_diffusion.fitting.steps import Step, Task


@contextmanager
def _frozen(capture: Capture, checkpointing: bool) -> Iterator[None]:
    with ExitStack() as undo:
        for module in capture.modules:
            undo.enter_context(constant(module))
        if checkpointing:
            undo.enter_context(capture.network.checkpointed())
        yield


def task_of(sample: Sample, energy: float, neutral: list[str]) -> Task:
    return Task(sample.capture.calls, float(difference(sample.trials).square().mean()) or 1, energy or 1, neutral)


def _draw(task: Task, move: Move, examples: Sequence[tuple[Pass, Tensor]], size: int, capture: Capture) -> Step:
    """Some pairs of one recorded batch."""
    lengths = torch.tensor([len(made) for _, made in examples], dtype=torch.float)
    example = examples[int(torch.multinomial(lengths, 1, generator=capture.generator))]
    pairs = torch.randperm(len(example[1]) // 2, generator=capture.generator)[:size].tolist()
    return capture.step(task, move, example, [2 * pair + side for pair in pairs for side in (0, 1)])


def tune(
    task: Task, model: nn.Module, sample: Sample, losses: Mapping[Loss, float], settings: Training, seed: int
) -> tuple[float, float]:
    """Train a module that gives a Move. Returns the loss on held-out pairs before and after."""
    model.to(sample.capture.device)

    @contextmanager
    def batch(held_out: bool, capture: Capture) -> Iterator[Callable[[], Tensor]]:
        step = _draw(task, model(), sample.examples[held_out], settings.batch_size, capture)
        with step.open():
            yield partial(total, losses, step)

    def checked() -> float:
        capture, values = sample.capture.reseeded(seed), []
        for _ in range(capture.checks):
            with batch(True, capture) as loss:
                values.append(float(loss()))
        return sum(values) / capture.checks

    with _frozen(sample.capture, settings.gradient_checkpointing):
        before, dtype = checked(), sample.capture.network.module.dtype
        train(
            model.parameters(), partial(batch, False, sample.capture), settings, dtype, sample.capture.progress.update
        )
        return before, checked()
