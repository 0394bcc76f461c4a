"""A scheduler's timesteps as noise: x = a x0 + b noise, at level b / (a + b)."""

from typing import Any

import torch
from torch import Tensor

from ccs_diffusion.core.maps import BANDS
from ccs_diffusion.core.trees import moved

# Latents are scaled to about unit variance. A first guess far beyond that is magnified error, not a picture.
LARGEST_RMS = 2.0
FLOW_SHIFT = 2.0  # flow models spend most of their steps at high noise


def per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


class Schedule:
    def __init__(self, scheduler: Any) -> None:
        config, name = scheduler.config, type(scheduler).__name__
        self.flow = name.startswith("FlowMatch") or bool(config.get("use_flow_sigmas"))
        self.prediction = "flow" if self.flow else config.get("prediction_type", "epsilon")
        discrete = hasattr(scheduler, "alphas_cumprod") and config.get("timestep_type") != "continuous"
        known = self.prediction in ("epsilon", "v_prediction", "sample")
        if config.get("invert_sigmas") or not (self.flow or (discrete and known)):
            raise ValueError(
                f"{name} with {self.prediction} prediction is not supported. Use a flow-matching scheduler, or one "
                "with discrete timesteps and epsilon, v or sample prediction, such as DDIM, Euler or DPM-Solver."
            )
        if self.flow:
            b = torch.linspace(0, 1, config.num_train_timesteps + 1)
            self.table = torch.stack([1 - b, b], dim=1)  # (a, b) at each whole timestep
        else:
            self.table = torch.stack([scheduler.alphas_cumprod, 1 - scheduler.alphas_cumprod], dim=1).float().sqrt()
        self.last = len(self.table) - 1
        levels = self.level(torch.arange(len(self.table)))  # few steps lie below level 0.25
        self.bands = ((levels - 0.25) / 0.75 * BANDS).long().clamp(0, BANDS - 1)

    def time(self, fraction: Tensor) -> Tensor:
        """The timestep this far from the end of a typical generation."""
        return self.last * (FLOW_SHIFT * fraction / (1 + (FLOW_SHIFT - 1) * fraction) if self.flow else fraction)

    def scales(self, t: Tensor) -> tuple[Tensor, ...]:
        """a and b at timesteps [rows] that may be fractional, on the device of `t`."""
        self.table = moved(self.table, t.device)
        t = t.float().clamp(0, self.last)
        return torch.lerp(self.table[t.floor().long()], self.table[t.ceil().long()], t.frac()[:, None]).unbind(1)

    def level(self, t: Tensor) -> Tensor:
        a, b = self.scales(t)
        return b / (a + b)

    def band(self, t: Tensor) -> Tensor:
        """Which of the bands of noise levels each timestep is in."""
        self.bands = moved(self.bands, t.device)
        return self.bands[t.long().clamp(0, self.last)]

    def clean(self, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """The x0 that a denoiser's output stands for, at one timestep per row."""
        a, b = (per_row(scale, x) for scale in self.scales(t))
        output, x = output[:, : x.shape[1]].float(), x.float()  # further channels hold a learned variance
        match self.prediction:
            case "epsilon":
                return (x - b * output) / a.clamp(min=1e-3)
            case "v_prediction":
                return a * x - b * output
            case "flow":
                return x - b * output
            case _:
                return output

    def renoise(self, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        a, b = (per_row(scale, clean) for scale in self.scales(t))
        rms = per_row(clean.flatten(1).square().mean(1).sqrt(), clean)
        return a * clean * (LARGEST_RMS / rms).clamp(max=1) + b * noise
