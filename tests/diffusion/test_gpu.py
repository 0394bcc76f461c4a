"""What only a CUDA device can show: placement, half precision, real offloading, Inductor and waiting."""

import pytest
import torch

from benchmarks.speed import synchronisations
from ccs_diffusion import Concept
from ccs_diffusion.methods import METHODS
from tests import tiny
from tests.diffusion.test_setups import assert_correct

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_concept_fitted_in_half_precision_edits_alike_on_the_cpu(family, tmp_path):
    pipe = tiny.build(family).to("cuda", torch.bfloat16)
    tiny.fit(pipe).save(tmp_path / "dog.safetensors")
    concept, changes = Concept.load(tmp_path / "dog.safetensors"), []
    assert torch.equal(tiny.latents(pipe, edits=[concept.remove(0)]), tiny.latents(pipe))
    for device in ("cuda", "cpu"):
        pipe = tiny.build(family).to(device)
        changes.append((tiny.latents(pipe, edits=[concept.remove(gate=False)]) - tiny.latents(pipe)).cpu())
    assert (changes[0] - changes[1]).norm() < 0.2 * changes[1].norm()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_fits_and_edits_in_float16(method):
    pipe = tiny.build("sd").to("cuda", torch.float16)
    concept = tiny.fit(pipe, method=method, training={"steps": 12} if METHODS[method].loss else None)
    edited = tiny.latents(pipe, edits=[concept.remove(gate=False)])
    assert edited.isfinite().all()
    assert not torch.equal(edited, tiny.latents(pipe))


@pytest.mark.parametrize("how", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloading(how):
    pipe = tiny.build("sd")
    getattr(pipe, how)()
    assert_correct(pipe)


def test_inductor():
    pipe = tiny.build("sd").to("cuda")
    concept = tiny.fit(pipe)
    pipe.unet.compile_repeated_blocks()
    assert_correct(pipe, concept)


def test_the_host_waits_once_more_for_an_edited_picture():
    pipe = tiny.build("sd").to("cuda")
    concept = tiny.fit(pipe)
    tiny.call(pipe, edits=(edits := [concept.remove(gate=False), concept.add()]))
    assert synchronisations(lambda: tiny.call(pipe, edits=edits)) == synchronisations(lambda: tiny.call(pipe)) + 1


def test_the_rest_of_the_interface(tmp_path):
    pipe = tiny.build("sd").to("cuda")
    concept, settings = tiny.fit(pipe, replace_with="cat"), tiny.generation(pipe)
    assert not torch.equal(tiny.latents(pipe, edits=[concept.replace(gate=False)]), tiny.latents(pipe))
    assert pipe.interference([concept], generation=settings)[0, 0] > 0.5
    assert pipe.heat_map("a dog", concept.remove(gate=False), **settings)[1].max() == 1
    assert pipe.export_lora(concept.remove(), tmp_path / "lora.safetensors", generation=settings).explained > 0.5
