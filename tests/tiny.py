"""Stock pipelines with tiny random weights. They show wiring, not effect."""

import inspect
import string
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import diffusers as d
import torch
import transformers as t

from ccs_diffusion import CCSPipeline
from ccs_diffusion.core import adding
from ccs_diffusion.diffusion.capture import Capture

LIMIT, WIDTH, POOLED, SIZE = 48, 16, 12, 16
PLACES = ("beach", "road", "hill", "lake", "farm", "roof", "bed", "boat")
PAIRS = [(f"a dog on a {place}", f"a {place}") for place in PLACES]
BACKGROUND = [f"{thing} by a {place}" for thing in ("cups", "a man", "rain") for place in PLACES]
CHAT = "{% for m in messages if m.role == 'user' %}"
CHAT += "[{{ m.content if m.content is string else m.content[0].text }}]{% endfor %}"
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}


def tokenizer():
    letters = string.ascii_lowercase + string.digits + string.punctuation
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    vocab = {word: i for i, word in enumerate(words)}
    return t.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=LIMIT, chat_template=CHAT)


def clip(cls=t.CLIPTextModel, width=WIDTH):
    sizes = {"hidden_size": width, "intermediate_size": 32, "projection_dim": POOLED, "max_position_embeddings": LIMIT}
    tokens = {"vocab_size": 140, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return cls(t.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens))


def t5(width=WIDTH):
    return t.T5EncoderModel(t.T5Config(vocab_size=140, d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def llm():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
    return t.Qwen3Model(
        t.Qwen3Config(vocab_size=140, hidden_size=WIDTH, intermediate_size=32, num_hidden_layers=2, **heads)
    )


def vae(channels=4, cls=d.AutoencoderKL, **extra):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return cls(
        block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, latent_channels=channels, **blocks, **extra
    )


def unet(channels=4, **extra):
    return d.UNet2DConditionModel(
        **{"in_channels": channels, "out_channels": channels, "cross_attention_dim": WIDTH} | extra,
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
    )


def ddim(prediction="epsilon"):
    return d.DDIMScheduler(prediction_type=prediction, clip_sample=False, steps_offset=1)


def sd(channels=4, prediction="epsilon", text=WIDTH, **extra):
    model = unet(channels, cross_attention_dim=text, **extra)
    parts = vae(channels), clip(width=text), tokenizer(), model, ddim(prediction)
    return d.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def sdxl():
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 6 * 4 + POOLED}
    model = unet(cross_attention_dim=2 * WIDTH, addition_embed_type="text_time", **added)
    encoders = clip(), clip(t.CLIPTextModelWithProjection)
    return d.StableDiffusionXLPipeline(vae(), *encoders, tokenizer(), tokenizer(), model, ddim())


def pixart(cls):
    sizes = {"cross_attention_dim": 16, "caption_channels": WIDTH, "in_channels": 4, "out_channels": 8}
    return cls(
        tokenizer(), t5(), vae(), d.PixArtTransformer2DModel(sample_size=8, num_layers=2, **HEADS, **sizes), ddim()
    )


def sana():
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    model = d.SanaTransformer2DModel(
        4, 4, num_layers=2, caption_channels=WIDTH, sample_size=8, timestep_scale=0.5, **HEADS, **cross
    )
    sides = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    coder = d.AutoencoderDC(
        latent_channels=4, **{f"{s}coder_{key}": x for key, x in sides.items() for s in ("en", "de")}
    )
    scheduler = d.DPMSolverMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    return d.SanaPipeline(tokenizer(), llm(), coder, model, scheduler)


def sd3():
    text = {"joint_attention_dim": 2 * WIDTH, "caption_projection_dim": 16, "pooled_projection_dim": 2 * POOLED}
    model = d.SD3Transformer2DModel(8, 2, 16, 3, dual_attention_layers=(0,), **HEADS, **text)
    clips = [part for _ in range(2) for part in (clip(t.CLIPTextModelWithProjection), tokenizer())]
    return d.StableDiffusion3Pipeline(
        model, d.FlowMatchEulerDiscreteScheduler(), vae(16, shift_factor=0.1), *clips, t5(2 * WIDTH), tokenizer()
    )


def flux():
    text = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "guidance_embeds": True}
    model = d.FluxTransformer2DModel(
        1, 16, num_layers=1, num_single_layers=2, axes_dims_rope=(2, 2, 4), **HEADS, **text
    )
    parts = vae(shift_factor=0.1), clip(), tokenizer(), t5(), tokenizer(), model
    return d.FluxPipeline(d.FlowMatchEulerDiscreteScheduler(), *parts)


def flux2(cls):
    text = {"joint_attention_dim": 2 * WIDTH, "guidance_embeds": cls is d.Flux2Pipeline, "axes_dims_rope": (2,) * 4}
    model = d.Flux2Transformer2DModel(1, 16, num_layers=1, num_single_layers=2, **HEADS, **text)
    return cls(d.FlowMatchEulerDiscreteScheduler(), vae(cls=d.AutoencoderKLFlux2), llm(), tokenizer(), model)


def qwen():
    model = d.QwenImageTransformer2DModel(2, 16, 4, 2, joint_attention_dim=WIDTH, axes_dims_rope=(2, 2, 4), **HEADS)
    coder = d.AutoencoderKLQwenImage(
        8, 4, [1, 1], 1, temperal_downsample=[False], latents_mean=[0] * 4, latents_std=[1] * 4
    )
    return d.QwenImagePipeline(d.FlowMatchEulerDiscreteScheduler(), coder, llm(), tokenizer(), model)


def z_image():
    sizes = {"dim": 16, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": WIDTH, "axes_dims": [2, 2, 4]}
    model = d.ZImageTransformer2DModel(in_channels=4, n_layers=2, n_refiner_layers=1, axes_lens=[128, 32, 32], **sizes)
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    return d.ZImagePipeline(d.FlowMatchEulerDiscreteScheduler(), vae(shift_factor=0.1), llm(), tokenizer(), model)


FAMILIES = {
    "sd": sd,
    "sdxl": sdxl,
    "pixart-alpha": lambda: pixart(d.PixArtAlphaPipeline),
    "pixart-sigma": lambda: pixart(d.PixArtSigmaPipeline),
    "sana": sana,
    "sd3": sd3,
    "flux": flux,
    "flux2": lambda: flux2(d.Flux2Pipeline),
    "flux2-klein": lambda: flux2(d.Flux2KleinPipeline),
    "qwen": qwen,
    "z-image": z_image,
}


def quiet(pipe):
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock(family, seed=0, **options):
    torch.manual_seed(seed)
    return quiet(FAMILIES[family](**options))


def build(family, **options):
    return CCSPipeline.from_pipe(stock(family, **options))


def denoiser(pipe):
    return pipe.components.get("unet") or pipe.transformer


def accepted(pipe, **options):
    return {key: value for key, value in options.items() if key in inspect.signature(pipe.__call__).parameters}


def generation(pipe):
    text = {"max_sequence_length": LIMIT, "text_encoder_out_layers": (1, 2), "complex_human_instruction": ["draw:"]}
    size = {"height": SIZE, "width": SIZE, "use_resolution_binning": False}
    if "Sana" in type(pipe).__name__:
        size |= {"height": 32, "width": 32}
    if "Qwen" in type(pipe).__name__:  # its instructions take many one-letter tokens
        text |= {"max_sequence_length": 200, "true_cfg_scale": 1.0}
    return accepted(pipe, num_inference_steps=4, clean_caption=False, **text, **size)


@contextmanager
def briefly():
    """A random model knows no concept, so the fit need not warn, nor settle. The demo's tests fit at full length."""
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),
        patch.object(adding, "STEPS", 20),
        patch.object(Capture, "checks", 4),
    ):
        yield


def fit(pipe, name="dog", **options):
    defaults = {"pairs": PAIRS, "background": BACKGROUND, "generation": generation(pipe), "progress": False}
    with briefly():
        return pipe.fit_concept(name, **defaults | options)


def call(pipe, prompt=("a dog on a hill", "rain"), **options):
    prompt = list(prompt) if isinstance(prompt, tuple) else prompt
    fixed = {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    return pipe(prompt=prompt, **generation(pipe) | fixed | options)


def latents(pipe, *args, **options):
    return call(pipe, *args, **options).images


def processors(pipe):
    return [module.processor for module in denoiser(pipe).modules() if hasattr(module, "processor")]
