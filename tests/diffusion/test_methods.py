"""Training, knobs, several concepts and diagnostics, on a tiny random pipeline."""

from itertools import permutations

import pytest
import torch
from accelerate import Accelerator

from ccs_diffusion.diagnostics import overlap
from tests import tiny


def fit_several(pipe, names=("dog", "cat", "van"), **options):
    concepts = [{"name": name, "pairs": [(a.replace("dog", name), b) for a, b in tiny.PAIRS]} for name in names]
    with tiny.briefly():
        return pipe.fit_concepts(concepts, background=tiny.BACKGROUND, progress=False, **options)


def trained(pipe, steps=4, loss=None, **training):
    return tiny.fit(pipe, method="adapter", loss=loss, training={"steps": steps} | training)


def reads(concept):
    return torch.cat([g.read.flatten() for g in concept.moves["remove"].maps.values()])


def test_an_adapter_starts_from_the_closed_form_and_stays_in_the_subspace(sd):
    pipe, default = sd
    assert torch.equal(reads(trained(pipe, 0)), reads(default))
    for free in (False, True):
        for site, g in trained(pipe, free=free).moves["remove"].maps.items():
            assert torch.equal(g.write, default.moves["remove"].maps[site].write) != free


def test_transport_is_diagonal_and_takes_unpaired_sets(sd):
    sets = {"source": [a for a, _ in tiny.PAIRS[:5]], "target": tiny.BACKGROUND[:11]}
    concept = tiny.fit(sd[0], pairs=None, method="ot", training={"steps": 4}, **sets)
    for g in concept.moves["remove"].maps.values():
        A = g.subspace.write.T @ g.read
        assert g.source == "output"
        assert (A - A.diag().diag()).norm() < 0.02 * A.norm()


@pytest.mark.parametrize(
    "loss",
    [
        "drift",
        {"transport": 1, "drift": 0.5},
        lambda step: step.images.mean(),
        lambda step: step.prediction.square().mean(),
    ],
)
def test_any_differentiable_loss_is_lowered(sd, loss):
    checks = trained(sd[0], 20, loss).checks
    assert checks.loss_after < checks.loss_before


def test_checkpointing_changes_nothing_but_accumulation_and_precision_do(sd):
    plain = reads(trained(sd[0], 2))
    torch.testing.assert_close(reads(trained(sd[0], 2, gradient_checkpointing=True)), plain)
    assert not sd[0].unet.is_gradient_checkpointing
    mine = Accelerator(cpu=True)
    for setting in ({"gradient_accumulation_steps": 2}, {"mixed_precision": "bf16"}):
        assert 0 < (reads(trained(sd[0], 2, **setting)) - plain).norm() < 0.2 * plain.norm()
    assert (mine.mixed_precision, mine.gradient_accumulation_steps) == ("no", 1)


def test_strength_is_a_smooth_slider_with_a_knob_per_coordinate(sd):
    pipe, concept = sd

    def change(strength):
        return tiny.latents(pipe, edits=[concept.remove(strength, gate=False)]) - tiny.latents(pipe)

    assert torch.equal(change([0.5] * 8), change(0.5))
    first, others = change([0.02] + [0] * 7), change(torch.tensor([0] + [0.02] * 7))
    assert min(first.norm(), others.norm()) > 0
    assert (first + others - change(0.02)).norm() < 0.05 * change(0.02).norm()


def test_blocks_limit_an_edit(sd):
    pipe, concept = sd
    seen = []
    with pipe.unet.mid_block.register_forward_hook(lambda *x: seen.append(x[2])):
        for blocks in ("up_blocks", ["down_blocks.0", "mid*"]):
            tiny.call(pipe, edits=[concept.remove(blocks=blocks, gate=False)], num_inference_steps=1)
    assert [torch.equal(x, seen[0]) for x in seen] == [True, True, True, False]


def test_the_order_of_edits_does_not_matter(sd):
    dog, cat, van = fit_several(sd[0])
    edits = [dog.remove(0.5, gate=False), cat.add(window=(1, 0.6)), van.remove(gate=False), sd[1].add(0.3)]
    first, *others = (tiny.latents(sd[0], edits=list(order)) for order in list(permutations(edits))[::5])
    assert all(torch.equal(first, other) for other in others)
    assert not any(torch.equal(first, tiny.latents(sd[0], edits=edits[:i] + edits[i + 1 :])) for i in range(4))


@pytest.mark.parametrize("scheme", ["joint", "gram-schmidt"])
def test_orthogonality_runs_from_none_to_strict(sd, scheme):
    fits = (fit_several(sd[0], rank=3, orthogonalise=scheme, orthogonality=weight) for weight in (0, 0.5, 1))
    none, soft, strict = map(overlap, fits)
    assert none[0, 1] > soft[0, 1] > strict[0, 1]
    torch.testing.assert_close(strict, torch.eye(3), atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="cannot be strictly orthogonal"):
        fit_several(sd[0], orthogonalise=scheme, orthogonality=1)


def test_overlap_needs_one_background(sd):
    with pytest.raises(ValueError, match="whitened differently"):
        overlap([sd[1], tiny.fit(sd[0], seed=1)])


def test_ranks_chosen_per_site_edit_and_take_knobs(sd):
    concept = tiny.fit(sd[0], rank="auto")
    assert concept.checks.explained > 0.5
    edits = (concept.remove(strength, gate=False) for strength in (1, [1] * concept.rank))
    assert torch.equal(*(tiny.latents(sd[0], edits=edit) for edit in edits))


def test_what_no_lora_can_hold_is_refused_with_the_way_out(sd, tmp_path):
    pipe, concept = sd
    for edit, way in ((concept.add(), r"`remove\(\)`"), (concept.remove(window=(1, 0.5)), "without `window`")):
        with pytest.raises(ValueError, match=way):
            pipe.export_lora(edit, tmp_path / "x")
    pixart = tiny.build("pixart-sigma")
    with pytest.raises(ValueError, match="cannot load a LoRA into PixArtSigmaPipeline"):
        pixart.export_lora(tiny.fit(pixart).remove(), tmp_path / "x", generation=tiny.generation(pixart))
    assert not list(tmp_path.iterdir())
