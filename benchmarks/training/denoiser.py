"""How either denoiser learns to predict clean latents from a frozen MiniLM's unmasked token states."""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from benchmarks.training.autoencoder import patch_transform, patches
from benchmarks.training.loop import RUNS, train
from benchmarks.training.rollouts import Rollouts
from benchmarks.world.captions import caption
from benchmarks.world.render import render
from benchmarks.world.scenes import PLACES, Scene
from ccs_diffusion.demo import TEXT_ENCODER, TOKENS

CAPTIONS, BATCH, ROLLOUTS = 80_000, 44, 10


def common_words() -> list[str]:
    """Whole words of the text encoder's vocabulary: the filler that training captions carry."""
    return sorted(w for w in AutoTokenizer.from_pretrained(TEXT_ENCODER).vocab if w.isascii() and w.isalpha())


@torch.no_grad()
def encoded_captions() -> dict[str, Tensor]:
    """Token states and labels of the training captions; row 0 is the empty caption."""
    path = RUNS / "captions.safetensors"
    if not path.exists():
        tokenizer, encoder = AutoTokenizer.from_pretrained(TEXT_ENCODER), AutoModel.from_pretrained(TEXT_ENCODER)
        rng, words = random.Random(0), common_words()
        scenes = [Scene.draw(rng) for _ in range(CAPTIONS)]
        texts = ["", *(caption(scene, rng, words) for scene in scenes[1:])]
        ids = tokenizer(texts, padding="max_length", max_length=TOKENS + 1, truncation=True, return_tensors="pt")
        whole = ids.input_ids[:, TOKENS] == tokenizer.pad_token_id
        with torch.autocast("cpu"):
            states = [encoder(part)[0].bfloat16() for part in tqdm(ids.input_ids[whole, :TOKENS].split(64))]
        labels = torch.tensor([scene.labels(rng) for scene in scenes])[whole]
        RUNS.mkdir(exist_ok=True)
        save_file({"states": torch.cat(states), "labels": labels}, path)
    return load_file(path)


def train_denoiser(model: nn.Module, predict: Callable[..., Tensor], scales: Tensor, name: str, steps: int) -> None:
    """`predict(x, t, token states)` gives x0, where x = a x0 + b noise and (a, b) = scales[:, t]."""
    data, transform = encoded_captions(), patch_transform()

    def latents(labels: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(patches(render(labels)), *transform)

    def arranged(labels: Tensor) -> Tensor:
        labels[:, :PLACES] = labels.gather(1, torch.rand(BATCH, PLACES).argsort(1))
        return latents(labels)

    rollouts = Rollouts(ROLLOUTS, data["labels"], latents, scales)

    def loss() -> Tensor:
        rows = torch.randint(1, len(data["labels"]), (BATCH,))
        clean, rearranged = arranged(data["labels"][rows]), arranged(data["labels"][rows])
        # Sampling in few steps blends layouts: show such blends, and ask for the clean picture.
        seen = torch.lerp(clean, rearranged, (torch.rand(BATCH, 1, 1, 1) - 0.55).clamp(min=0))
        t = (1040 * torch.rand(BATCH) ** 0.6).long().clamp(max=999)
        a, b = scales[:, t, None, None, None]
        signal = a * (t < 999).view(-1, 1, 1, 1)  # sampling starts from pure noise
        noisy = signal * seen + b * torch.randn_like(clean)
        ordinary = noisy, t, rows * (torch.rand(BATCH) > 0.08)
        x, t, rows = map(torch.cat, zip(ordinary, rollouts.inputs(), strict=True))
        predicted = predict(x, t, data["states"][rows]).float()
        errors = (predicted[:BATCH] - clean).square().mean((1, 2, 3))
        return (errors.sum() + rollouts.advance(predicted[BATCH:]).sum()) / len(predicted)

    train(model, loss, name, steps, 3e-3)
