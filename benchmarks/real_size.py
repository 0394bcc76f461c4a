"""Real architectures with random weights: they cost what the real models cost, and draw nothing."""

import diffusers as d
import torch
import transformers as t
from open_clip.tokenizer import SimpleTokenizer
from torch import Tensor, nn

CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def _tokenizer() -> t.CLIPTokenizer:
    """CLIP's own, from the vocabulary that open_clip ships."""
    own = SimpleTokenizer()
    ends = {"bos_token": "<start_of_text>"} | dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<end_of_text>")
    return t.CLIPTokenizer(vocab=own.encoder, merges=list(own.bpe_ranks), model_max_length=77, **ends)


def _vae(channels: int = 4, **extra: float) -> d.AutoencoderKL:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return d.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=channels, **blocks, **extra
    )


def _ddim() -> d.DDIMScheduler:
    return d.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
    )


def sd15() -> d.DiffusionPipeline:
    unet, text = (
        d.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        t.CLIPTextModel(t.CLIPTextConfig(**CLIP_L)),
    )
    return d.StableDiffusionPipeline(
        _vae(), text, _tokenizer(), unet, _ddim(), None, None, requires_safety_checker=False
    )


def sdxl(**text: int) -> d.DiffusionPipeline:
    first = t.CLIPTextModel(t.CLIPTextConfig(**CLIP_L | text))
    second = t.CLIPTextModelWithProjection(t.CLIPTextConfig(projection_dim=1280, **CLIP_G | text))
    return d.StableDiffusionXLPipeline(
        _vae(), first, second, _tokenizer(), _tokenizer(), d.UNet2DConditionModel(128, **SDXL), _ddim()
    )


def flux() -> d.DiffusionPipeline:
    """CLIP's tokenizer stands in for T5's."""
    text = (
        t.CLIPTextModel(t.CLIPTextConfig(**CLIP_L)),
        _tokenizer(),
        t.T5EncoderModel(t.T5Config(vocab_size=49408, **T5_XXL)),
        _tokenizer(),
    )
    transformer = d.FluxTransformer2DModel(guidance_embeds=True)
    return d.FluxPipeline(d.FlowMatchEulerDiscreteScheduler(shift=3.0), _vae(16, shift_factor=0.1), *text, transformer)


class _Slice(nn.Module):
    def __init__(self, width: int, factor: float = 1.0) -> None:
        super().__init__()
        self.width, self.factor = width, factor

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return self.factor * x[..., -self.width :]


def sdxl_sites() -> d.DiffusionPipeline:
    """SDXL's 70 sites at their real widths, with the work between them taken out, so that a CPU can run many pairs.

    What a fit keeps on the host, and writes to a file, depends on the sites alone.
    """
    with torch.device("meta"):
        pipe = sdxl(num_hidden_layers=1, intermediate_size=64)
        for m in list(pipe.unet.modules()):
            if hasattr(m, "attn2"):
                m.attn1 = m.ff = _Slice(m.dim, 0.0)
                m.attn2.to_k = m.attn2.to_v = m.attn2.to_q = _Slice(m.dim)
            if hasattr(m, "conv2"):
                m.conv1, m.conv2 = (nn.Conv2d(c.in_channels, c.out_channels, 1, groups=32) for c in (m.conv1, m.conv2))
    for m in pipe.unet.to_empty(device="cpu").modules():
        getattr(m, "reset_parameters", int)()
    parts = {name: type(m)(m.config) for name, m in pipe.components.items() if isinstance(m, t.PreTrainedModel)}
    return d.StableDiffusionXLPipeline(**pipe.components | parts | {"vae": _vae()})
