"""The one optimisation loop that every model here is trained with."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from tqdm import trange

from benchmarks.world.scenes import Scene

RUNS = Path("runs")


def draw_labels(count: int, rng: random.Random) -> Tensor:
    return torch.tensor([Scene.draw(rng).labels(rng) for _ in range(count)])


def train(model: nn.Module, loss: Callable[[], Tensor], name: str, steps: int, rate: float) -> None:
    """Muon on hidden matrices, AdamW on the rest, in bfloat16; the rate falls to 0 over the last 60%.

    Weights are saved under `runs/` every 250 steps, and a run goes on from the latest of them.
    """
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    hidden = [p for key, p in trained.items() if p.ndim > 1 and min(p.shape[:2]) > 16 and "_embedding.w" not in key]
    rest = list(set(trained.values()) - set(hidden))
    matrices = [p.detach().flatten(1) for p in hidden]  # Muon takes matrices only; these share the weights' memory
    optimisers = (
        torch.optim.Muon(matrices, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, betas=(0.9, 0.99), weight_decay=0, fused=True),
    )

    folder = RUNS / name
    folder.mkdir(parents=True, exist_ok=True)
    start = max((int(path.stem) for path in folder.glob("*.safetensors")), default=0)
    if start:
        load_model(model, folder / f"{start}.safetensors")

    average = None
    for step in (bar := trange(start + 1, steps + 1, desc=name, mininterval=20)):
        with torch.autocast("cpu"):
            value = loss()
        model.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(trained.values(), 1.0)
        for matrix, p in zip(matrices, hidden, strict=True):
            matrix.grad = None if p.grad is None else p.grad.flatten(1)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(step / 100, 1, (steps + 1 - step) / (0.6 * steps))
            optimiser.step()
        average = value.item() if average is None else 0.98 * average + 0.02 * value.item()
        bar.set_postfix(loss=f"{average:.5f}", refresh=False)
        if step % 250 == 0 or step == steps:
            save_model(model, str(folder / f"{step}.safetensors"))
    model.eval()
