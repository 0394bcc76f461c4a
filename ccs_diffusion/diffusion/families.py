"""What differs between model families, as a table."""

from dataclasses import dataclass
from typing import Literal

type Key = int | str  # the position or keyword of one of the denoiser's arguments


@dataclass(frozen=True)
class Family:
    name: str
    plain: str  # the stock text-to-image class, through which every fit runs
    variants: tuple[str, ...] = ()  # the other stock classes: these words, put before "Pipeline" in its name
    denoiser: str = "transformer"  # the pipeline's attribute
    attention: str = r".*\.attn"  # matches the names of the modules that carry text into the picture
    latents: Key = "hidden_states"
    time: Key = "timestep"
    text: Key = "encoder_hidden_states"
    time_range: tuple[float, float] = (0, 1000)  # the time argument at the scheduler's timesteps 0 and 1000
    guidance: Literal["first", "last", "second call"] = "first"  # where the rows without the prompt are
    embedded: str = ""  # the denoiser's setting that makes `guidance_scale` one of its inputs
    pooled: tuple[str, ...] = ()  # the keys that lead to the pooled text in the denoiser's arguments
    pooled_layer: str = ""  # the linear layer that reads it
    tokenizers: tuple[str, ...] = ("tokenizer",)
    stream: tuple[str, ...] = ()  # in joint attention, the encoders whose tokens make up the text stream, in order
    ragged: bool = False  # whether padding is taken out of the text stream
    listed: tuple[Key, ...] = ()  # arguments that are lists with one entry per row
    shared: tuple[Key, ...] = ()  # tensors that have no dimension for rows

    @property
    def pipelines(self) -> list[str]:
        return [self.plain, *(self.plain.replace("Pipeline", f"{variant}Pipeline") for variant in self.variants)]


PICTURES = ("Img2Img", "Inpaint", "ControlNet")
CONTROLLED = (*PICTURES, "ControlNetImg2Img", "ControlNetInpaint")
CROSS, EMBEDDER = r".*\.attn2", "time_text_embed.text_embedder.linear_1"
TWO_TOKENIZERS = ("tokenizer", "tokenizer_2")

FAMILIES = (
    Family(
        "Stable Diffusion", "StableDiffusionPipeline", (*CONTROLLED, "Adapter"), "unet", CROSS, latents=0, time=1,
        embedded="time_cond_proj_dim",
    ),
    Family(
        "SDXL", "StableDiffusionXLPipeline", (*CONTROLLED, "Adapter"), "unet", CROSS, latents=0, time=1,
        embedded="time_cond_proj_dim", pooled=("added_cond_kwargs", "text_embeds"),
        pooled_layer="add_embedding.linear_1", tokenizers=TWO_TOKENIZERS,
    ),
    Family("PixArt", "PixArtAlphaPipeline", attention=CROSS, latents=0),
    Family("PixArt", "PixArtSigmaPipeline", attention=CROSS, latents=0),
    Family("Sana", "SanaPipeline", attention=CROSS, latents=0),
    Family(
        "SD3", "StableDiffusion3Pipeline", PICTURES, pooled=("pooled_projections",), pooled_layer=EMBEDDER,
        tokenizers=(*TWO_TOKENIZERS, "tokenizer_3"), stream=("text_encoder", "text_encoder_3"),
    ),
    Family(
        "FLUX.1", "FluxPipeline", CONTROLLED, time_range=(0, 1), guidance="second call", embedded="guidance_embeds",
        pooled=("pooled_projections",), pooled_layer=EMBEDDER, tokenizers=TWO_TOKENIZERS, stream=("text_encoder_2",),
        shared=("txt_ids", "img_ids"),
    ),
    Family("FLUX.2", "Flux2Pipeline", time_range=(0, 1), embedded="guidance_embeds", stream=("text_encoder",)),
    Family("FLUX.2", "Flux2KleinPipeline", time_range=(0, 1), guidance="second call", stream=("text_encoder",)),
    Family(
        "Qwen-Image", "QwenImagePipeline", PICTURES, time_range=(0, 1), guidance="second call",
        embedded="guidance_embeds", stream=("text_encoder",), ragged=True, listed=("img_shapes",),
    ),
    Family(
        "Z-Image", "ZImagePipeline", ("Img2Img", "Inpaint"), attention=r"layers\.\d+\.attention", latents=0, time=1,
        text=2, time_range=(1, 0), guidance="last", stream=("text_encoder",), ragged=True, listed=(0, 2),
    ),
)  # fmt: skip


def family_of(pipeline: str) -> Family:
    for family in FAMILIES:
        if pipeline in family.pipelines:
            return family
    supported = ", ".join(family.plain for family in FAMILIES)
    raise ValueError(
        f"{pipeline} is not a supported pipeline or model family. Load one of {supported}, or its img2img, "
        "inpainting or ControlNet class."
    )
