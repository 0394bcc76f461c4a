"""The pipelines that people really run. An edit is correct if it gives what it gives on the plain pipeline, or moves
the result towards the caption without the concept.
"""

import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from PIL import Image

from ccs_diffusion import CCSPipeline
from ccs_diffusion.diffusion.denoiser import Denoiser
from ccs_diffusion.diffusion.families import FAMILIES
from tests import tiny

WITH, WITHOUT = ("a dog on a hill", "a dog on a pier"), ("a hill", "a pier")
PICTURE = Image.radial_gradient("L").resize((tiny.SIZE, tiny.SIZE)).convert("RGB")
MASK = Image.linear_gradient("L").resize((tiny.SIZE, tiny.SIZE))


def assert_correct(pipe, concept=None, **options):
    concept = concept or tiny.fit(pipe, generation=tiny.generation(pipe) | options)
    before, wanted = (tiny.latents(pipe, prompts, **options).float() for prompts in (WITH, WITHOUT))
    after = tiny.latents(pipe, WITH, edits=[concept.remove(gate=False)], **options).float()
    assert (after - wanted).norm() < 0.85 * (before - wanted).norm()
    assert torch.equal(tiny.latents(pipe, WITH, edits=[concept.remove(0)], **options).float(), before)


def assert_same_edit(pipe, sd, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        for edits in ([], [sd[1].remove(gate=False)], [sd[1].add(0.5)], []):
            wanted = tiny.latents(sd[0], edits=edits)
            torch.testing.assert_close(tiny.latents(pipe, edits=edits, **options), wanted, atol=2e-3, rtol=1e-3)


def recast(pipe, name, **more):
    cls, known = getattr(diffusers, name), pipe.components | more
    parts = {key: known[key] for key in inspect.signature(cls).parameters if key in known}
    return CCSPipeline.from_pipe(tiny.quiet(cls(**parts)))


def test_every_listed_class_exists():
    assert not [name for family in FAMILIES for name in family.pipelines if not hasattr(diffusers, name)]


@pytest.mark.parametrize("variant", ["Img2Img", "Inpaint"])
@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "flux", "qwen", "z-image"])
def test_a_users_picture(family, variant):
    plain = tiny.stock(family)
    pipe = recast(plain, type(plain).__name__.replace("Pipeline", f"{variant}Pipeline"))
    options = tiny.accepted(pipe, image=[PICTURE] * 2, mask_image=[MASK] * 2, strength=0.75)
    concept = tiny.fit(pipe, generation=tiny.generation(pipe) | options)
    assert concept.checksum == tiny.fit(CCSPipeline.from_pipe(plain)).checksum

    def by_hand(call, run):
        rows, move = call.prompted(2), concept.moves["remove"]
        edits = denoiser.taps(call.rows(rows), move)
        taken = {
            site: lambda x, f=f: x.output.slice_scatter(f(x.at(rows)), 0, rows.start, rows.stop)
            for site, f in edits.items()
        }
        with denoiser.tapped(call, taken) as edited:
            return run(edited)

    denoiser, before = Denoiser(pipe, pipe._family), tiny.latents(pipe, **options)
    with denoiser.intercepted(by_hand):
        wanted = tiny.latents(pipe, **options)
    assert (tiny.latents(pipe, edits=[concept.remove(gate=False)], **options) - wanted).norm() < 0.01 * (
        before - wanted
    ).norm()
    with pytest.raises(ValueError, match="covers no step"):  # the step that the picture stands in for
        tiny.call(pipe, edits=[concept.remove(window=(1, 0.94))], **options)


def test_an_inpainting_checkpoint():
    pipe = recast(tiny.stock("sd", in_channels=9), "StableDiffusionInpaintPipeline")
    assert_correct(pipe, image=PICTURE, mask_image=MASK)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
@pytest.mark.parametrize("guess_mode", [False, True])
def test_controlnet(family, guess_mode):
    plain = tiny.stock(family)
    control = diffusers.ControlNetModel.from_unet(plain.unet, conditioning_embedding_out_channels=(4, 4))
    torch.nn.init.normal_(control.controlnet_mid_block.weight, std=0.05)
    pipe = recast(plain, type(plain).__name__.replace("Pipeline", "ControlNetPipeline"), controlnet=control)
    assert_correct(pipe, image=PICTURE, guess_mode=guess_mode)


def test_an_ip_adapter(sd):
    pipe = tiny.build("sd")
    projection = {"proj.weight": torch.randn(4 * 16, 8), "proj.bias": torch.zeros(4 * 16)}
    projection |= {"norm.weight": torch.ones(16), "norm.bias": torch.zeros(16)}
    widths = [pipe.unet.get_submodule(name[:-10]).inner_dim for name in pipe.unet.attn_processors if "attn2" in name]
    keys = {f"{2 * i + 1}.to_{x}_ip.weight": torch.randn(d, 16) / 20 for i, d in enumerate(widths) for x in "kv"}
    pipe.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": keys}])
    picture = {"ip_adapter_image_embeds": [torch.randn(2, 1, 8)]}
    assert_correct(pipe, **picture)
    assert_correct(pipe, sd[1], **picture)
    with pytest.raises(ValueError, match="IP-Adapter"):
        tiny.fit(pipe)


def test_a_loaded_lora(sd):
    pipe = tiny.build("sd")
    pipe.unet.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=1, target_modules=["to_v", "to_out.0"], init_lora_weights=False)
    )
    assert_correct(pipe)
    assert_correct(pipe, sd[1], cross_attention_kwargs={"scale": 0.5})


def test_from_pipe_neither_copies_nor_casts():
    stock = tiny.stock("sd").to(torch.bfloat16)
    pipe = CCSPipeline.from_pipe(stock)
    assert all(pipe.components[name] is part for name, part in stock.components.items())
    assert pipe.unet.dtype == torch.bfloat16
    assert not isinstance(stock, CCSPipeline)


def test_from_single_file(sd, tmp_path, monkeypatch):
    """Reading the original layout is diffusers' job, and needs a real checkpoint."""
    cls, asked = diffusers.StableDiffusionPipeline, []
    monkeypatch.setattr(
        cls, "from_single_file", lambda *args, **kwargs: asked.append((args, kwargs)) or tiny.stock("sd")
    )
    assert_same_edit(CCSPipeline.from_single_file(tmp_path / "m.safetensors", cls, config="here"), sd)
    assert asked == [((str(tmp_path / "m.safetensors"),), {"config": "here"})]
    with pytest.raises(ValueError, match="pickle"):
        CCSPipeline.from_single_file(tmp_path / "m.ckpt", cls)


@pytest.mark.parametrize("method", ["adapter", "bitfit"])
def test_a_model_loaded_in_inference_mode_trains_alike(sd, method):
    with torch.inference_mode():
        pipe = tiny.build("sd")
    first, second = (tiny.fit(x, method=method, training={"steps": 2}) for x in (pipe, sd[0]))
    assert first.checksum == second.checksum
    assert all(p.requires_grad and p.grad is None for p in sd[0].unet.parameters())


def test_prompt_embeddings(sd):
    embeds, _ = sd[0].encode_prompt(["a dog on a hill", "rain"], "cpu", 1, False)
    assert_same_edit(sd[0], sd, prompt=None, prompt_embeds=embeds)


@pytest.mark.parametrize(
    "options",
    [
        {"num_images_per_prompt": 3},
        {"negative_prompt": ["blur", "a dog"]},
        {"num_inference_steps": 1, "guidance_scale": 0.0},
        {"num_inference_steps": 2, "guidance_scale": 1.0},
    ],
    ids=str,
)
def test_call_options(options):
    pipe = tiny.build("sd")
    pipe.scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="trailing")
    assert_correct(pipe, **options)


@pytest.mark.parametrize(
    "name",
    [
        *("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "PNDM", "DDPM", "LCM", "TCD"),
        *("DPMSolverMultistep", "DPMSolverSinglestep", "UniPCMultistep", "LMSDiscrete", "KDPM2Discrete"),
    ],
)
def test_schedulers(name):
    pipe = tiny.build("sd")
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config)
    assert_correct(pipe)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(sd, dtype):
    pipe = tiny.build("sd").to(dtype)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for concept in (sd[1], tiny.fit(pipe), tiny.fit(pipe, method="adapter", training={"steps": 2})):
            assert_correct(pipe, concept)
            assert tiny.latents(pipe, edits=[concept.remove(gate=False)]).dtype == dtype


@pytest.mark.parametrize(
    "prepare",
    [
        lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
        lambda pipe: accelerate.cpu_offload(pipe.unet, torch.device("cpu")),
        lambda pipe: pipe.fuse_qkv_projections(vae=False),
        lambda pipe: pipe.enable_attention_slicing(1),
    ],
    ids=["model offload", "sequential offload", "fused QKV", "slicing"],
)
def test_memory_savers(sd, prepare):
    pipe = tiny.build("sd")
    prepare(pipe)
    assert_same_edit(pipe, sd)
    assert_correct(pipe)


@pytest.mark.parametrize(
    ("how", "family"), [("wrapped", "pixart-sigma"), ("in place", "pixart-sigma"), ("regional", "sd")]
)
def test_edits_attached_or_changed_after_compiling_take_effect(how, family):
    """A whole UNet takes several times as long to trace as a transformer."""
    torch.compiler.reset()
    plain, pipe = tiny.build(family), tiny.build(family)
    if how == "wrapped":
        pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    else:
        (pipe.transformer.compile if how == "in place" else pipe.unet.compile_repeated_blocks)(backend="eager")
    assert_same_edit(pipe, (plain, tiny.fit(plain)))


def test_threads_do_not_see_each_others_edits(sd):
    pipe, concept = sd
    jobs = [[concept.remove(strength, gate=False)] if strength else [] for strength in (0, 1, 2) * 2]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda edits: tiny.latents(pipe, edits=edits), jobs))
    assert all(torch.equal(x, tiny.latents(pipe, edits=edits)) for x, edits in zip(together, jobs, strict=True))


def test_what_cannot_work_is_named(sd):
    pipe = tiny.build("sd")
    pipe.scheduler = diffusers.EDMEulerScheduler()
    with pytest.raises(ValueError, match="EDMEulerScheduler"):
        tiny.call(pipe, edits=[sd[1].remove()])
    with pytest.raises(ValueError, match="StableDiffusionPAGPipeline"):
        recast(sd[0], "StableDiffusionPAGPipeline", unet=tiny.unet())
    flux = tiny.build("flux")
    edits = [tiny.fit(flux).remove()]
    flux.transformer.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="FirstBlockCacheConfig"):
        tiny.call(flux, edits=edits)
