"""The joint-attention denoiser: a stock FLUX.1 transformer with flow matching and pooled text."""

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline, FluxTransformer2DModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel

from benchmarks import DEVICE
from benchmarks.joint import SHIFT
from benchmarks.training.autoencoder import CHANNELS
from benchmarks.training.denoiser import train_denoiser
from ccs_diffusion.demo import TEXT_ENCODER, TOKENS

GRID = 6  # tokens a side, each of 2 x 2 latent positions


def build() -> FluxTransformer2DModel:
    torch.manual_seed(0)
    return FluxTransformer2DModel(
        in_channels=4 * CHANNELS,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=4,
        attention_head_dim=32,
        joint_attention_dim=384,
        pooled_projection_dim=384,
        axes_dims_rope=(4, 14, 14),
    )


def train_flux(steps: int, large_steps: int) -> FluxTransformer2DModel:
    pooler = AutoModel.from_pretrained(TEXT_ENCODER, dtype=torch.float32).pooler.requires_grad_(False).to(DEVICE)
    flux, even = build(), torch.arange(1, 1001) / 1000
    sigmas = SHIFT * even / (1 + (SHIFT - 1) * even)
    ids = {
        "txt_ids": torch.zeros(TOKENS, 3, device=DEVICE),
        "img_ids": FluxPipeline._prepare_latent_image_ids(1, GRID, GRID, DEVICE, None),
    }

    def predict(x: Tensor, t: Tensor, states: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, enabled=False):
            pooled, sigma = pooler(states.float()), sigmas.to(DEVICE)[t]
        with sdpa_kernel(SDPBackend.MATH):  # on a CPU its backward pass beats the fused kernel's
            velocity = flux(F.pixel_unshuffle(x, 2).flatten(2).mT, states, pooled, sigma, **ids).sample
        return x - sigma.view(-1, 1, 1, 1) * F.pixel_shuffle(velocity.mT.unflatten(2, (GRID, GRID)), 2)

    train_denoiser(flux, predict, torch.stack([1 - sigmas, sigmas]), "flux", steps)
    train_denoiser(flux, predict, torch.stack([1 - sigmas, sigmas]), "flux-large-batches", large_steps, size=6)
    return flux
