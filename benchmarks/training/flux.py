"""The joint-attention denoiser: a stock FLUX.1 transformer with flow matching and pooled text."""

import torch
import torch.nn.functional as F
from diffusers import FluxPipeline, FluxTransformer2DModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModel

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


def train_flux(steps: int) -> FluxTransformer2DModel:
    pooler = AutoModel.from_pretrained(TEXT_ENCODER).pooler.requires_grad_(False)
    flux, even = build(), torch.arange(1, 1001) / 1000
    sigmas = SHIFT * even / (1 + (SHIFT - 1) * even)
    ids = {
        "txt_ids": torch.zeros(TOKENS, 3),
        "img_ids": FluxPipeline._prepare_latent_image_ids(1, GRID, GRID, "cpu", None),
    }

    def predict(x: Tensor, t: Tensor, states: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            pooled = pooler(states.float())
        with sdpa_kernel(SDPBackend.MATH):  # on a CPU its backward pass beats the fused kernel's
            velocity = flux(F.pixel_unshuffle(x, 2).flatten(2).mT, states, pooled, sigmas[t], **ids).sample
        return x - sigmas[t].view(-1, 1, 1, 1) * F.pixel_shuffle(velocity.mT.unflatten(2, (GRID, GRID)), 2)

    train_denoiser(flux, predict, torch.stack([1 - sigmas, sigmas]), "flux", steps)
    return flux
