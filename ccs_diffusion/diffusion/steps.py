"""A batch of training on pictures, and the loss that only pictures have."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from ccs_diffusion.core.maps import Move
from ccs_diffusion.diffusion.calls import TEXT, Call
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.fitting.alignment import token_weights
from ccs_diffusion.fitting.steps import Step, Task
lazy from ccs_diffusion.evaluation.clip import ClipScorer


class PictureStep(Step):
    """Predictions are clean latents."""

    def __init__(self, probe: Probe, task: Task, move: Move, pairs: Call, prompts: Sequence[str], seed: int) -> None:
        super().__init__(probe.denoiser, task, move, pairs, prompts, seed)
        self.probe, self.level = probe, probe.denoiser.schedule.level(self._source.time)

    def _through(self, call: Call) -> Call:
        return call.through(self._taps)

    def _alike(self, neutral: Call) -> Call:
        return neutral.at(self._source.latents, self._source.time)

    def _real(self, site: str, z: Tensor, call: Call) -> Tensor:
        return token_weights(call.ids if site.endswith(TEXT) else None, *z.shape[:2]) > 0

    @cached_property
    def images(self) -> Tensor:
        """`prediction` decoded: [rows, 3, height, width] in 0..1."""
        return self.probe.decode(self.prediction)


class ClipReward:
    """Minus CLIP's reward for a picture that is nearer its counterfactual caption than its own, as cosines."""

    def __init__(self, scorer: ClipScorer | None = None) -> None:
        self.scorer = scorer

    def __call__(self, step: PictureStep) -> Tensor:
        if self.scorer is None:
            self.scorer = ClipScorer.suiting(step.probe.pipe.name_or_path, step.level.device)
        own, wanted = map(self.scorer.encode_texts, (step.prompts, step.counterfactual_prompts))
        return (self.scorer.encode_pixels(step.images) * (own - 2 * wanted)).sum(1).mean()
