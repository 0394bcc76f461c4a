"""Exact effects on tiny random pipelines of every family."""

import inspect
from dataclasses import replace

import diffusers
import pytest
import torch

from ccs_diffusion import CCSPipeline, Concept, overlap
from ccs_diffusion.core.maps import Move
from ccs_diffusion.diffusion.calls import INPUT, POOLED, TEXT
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.diffusion.export import convert
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.diffusion.schedule import Schedule
from ccs_diffusion.fitting.alignment import align
from tests import tiny


def denoiser_outputs(pipe, **options):
    """Each row of each denoiser call as the pipeline gets it, when every step starts from the same latents."""
    outputs, cls = [], type(tiny.denoiser(pipe))
    forward = cls.__call__
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(pipe.scheduler), "step", lambda _, t, x, **__: (x.clone(), x))
        patch.setattr(cls, "__call__", lambda *a, **k: outputs.append(forward(*a, **k)) or outputs[-1])
        tiny.call(pipe, **options)
    return [row for output in outputs for row in output[0]]


def changed(pipe, edits, **options):
    """A digit for each row of each call, in order: whether an edit alters it."""
    rows = zip(denoiser_outputs(pipe, edits=edits, **options), denoiser_outputs(pipe, **options), strict=True)
    return "".join(str(int(not torch.equal(*two))) for two in rows)


def guidance(pipe, on):
    """The arguments that turn guidance on or off, and which rows of one step then carry two prompts."""
    name = type(pipe).__name__
    if name == "Flux2Pipeline":
        return {}, "11"
    if tiny.accepted(pipe, true_cfg_scale=1):
        return ({"true_cfg_scale": 3.0, "negative_prompt": ["blur"] * 2}, "1100") if on else ({}, "11")
    rows = "1100" if name in ("ZImagePipeline", "Flux2KleinPipeline") else "0011"
    return ({"guidance_scale": 5.0}, rows) if on else ({"guidance_scale": 0.0}, "11")


def probe(pipe):
    return Probe(pipe, pipe._family, tiny.generation(pipe))


def test_it_is_the_stock_pipeline_and_saves_as_one(fitted, tmp_path):
    pipe, concept = fitted
    pipe.save_pretrained(tmp_path)
    stock, again = diffusers.DiffusionPipeline.from_pretrained(tmp_path), CCSPipeline.from_pretrained(tmp_path)
    assert not isinstance(stock, CCSPipeline)
    assert isinstance(again, CCSPipeline)
    assert isinstance(again, type(stock))
    assert set(inspect.signature(stock.__call__).parameters) <= set(inspect.signature(again.__call__).parameters)
    for edits in (None, [], [concept.remove(0)], [concept.remove(0, gate=False), concept.add(0)]):
        assert torch.equal(tiny.latents(again, edits=edits), tiny.latents(stock))


@pytest.mark.parametrize("on", [False, True])
def test_only_prompted_rows_inside_the_window_change(fitted, on):
    pipe, concept = fitted
    options, rows = guidance(pipe, on)
    options["num_images_per_prompt"], rows = 2, "".join(2 * digit for digit in rows)
    tiny.call(pipe)
    t = pipe.scheduler.timesteps
    for first, last in ((0, 3), (1, 2), (0, 0), (3, 3)):
        wanted = "".join(rows if first <= step <= last else "0" * len(rows) for step in range(4))
        span = t[[first, last]]
        for window in ({"timesteps": span.tolist()}, {"window": Schedule(pipe.scheduler).level(span).tolist()}):
            assert changed(pipe, [concept.remove(**window, gate=False)], **options) == wanted


def test_a_site_changes_its_own_tokens_inside_its_subspace_and_nothing_before_it(fitted):
    pipe, concept = fitted
    denoiser, call = probe(pipe).denoiser, probe(pipe).record(["a dog on a hill", "rain"])

    def run(maps):
        edits, seen = denoiser.taps(call, Move(maps)), {}

        def watch(site):
            return lambda x: seen.setdefault(site, edits[site](x) if site in edits else x.output)

        with torch.no_grad():
            return denoiser.predict(call, {site: watch(site) for site in denoiser.sites}), seen

    plain, before = run({})
    assert list(before) and set(before) == set(concept.sites)
    tokens = call.latents.shape[1] if call.latents.ndim == 3 else None
    for site, g in concept.moves["remove"].maps.items():
        edited, after = run({site: g})
        assert not torch.equal(edited, plain)
        upstream = list(before)[: list(before).index(site)]
        same_block = [
            other for other in before if other != site and other.removesuffix(TEXT) == site.removesuffix(TEXT)
        ]
        assert all(torch.equal(after[other], before[other]) for other in upstream + same_block)
        move = after[site] - before[site]
        outside = move - move @ torch.linalg.pinv(g.write).T @ g.write.T
        assert outside.norm() < 1e-2 * move.norm()
        if site.endswith(TEXT):
            assert move.shape[1] >= min(max(map(len, call.ids)), 200)
        elif tokens and site != POOLED:
            assert move.shape[1] == tokens


def test_every_stream_is_a_site(fitted):
    pipe, concept = fitted
    name = type(pipe).__name__.removesuffix("Pipeline")
    assert (POOLED in concept.sites) == (name in ("StableDiffusionXL", "StableDiffusion3", "Flux"))
    joint = name in ("StableDiffusion3", "Flux", "Flux2", "Flux2Klein", "QwenImage", "ZImage")
    assert any(site.endswith(TEXT) for site in concept.sites) == joint
    assert (INPUT in concept.sites) == joint
    assert concept.moves["add"].sites == [site for site in concept.sites if site != INPUT]
    for site in concept.sites:  # so each can be edited alone
        assert list(filter(concept.remove(blocks=site).acts_at, concept.sites)) == [site]


def test_the_text_as_it_enters_is_edited_only_to_remove(fitted):
    pipe, concept = fitted
    assert torch.equal(*(tiny.latents(pipe, edits=[concept.add(blocks=x)]) for x in (concept.sites, None)))
    with pytest.raises(ValueError, match="puts nothing in" if INPUT in concept.sites else "matches no site"):
        concept.add(blocks=INPUT)
    maps = {site: g for site, g in concept.moves["remove"].maps.items() if site != INPUT}
    assert overlap([concept, replace(concept, moves={"remove": Move(maps)})])[0, 1] > 0.99


def test_an_edit_of_the_text_alone_has_no_heat_map():
    pipe = tiny.build("flux")
    with pytest.raises(ValueError, match="act only on the text"):
        pipe.heat_map("a dog", tiny.fit(pipe).remove(blocks=[INPUT, POOLED]))


def test_each_picture_has_its_own_gate(fitted):
    pipe, concept = fitted
    scores = [row[0].score for row in tiny.call(pipe, edits=[concept.remove()]).gates]
    between = replace(concept, gate=replace(concept.gate, threshold=sum(scores) / 2))
    output, plain = tiny.call(pipe, edits=[between.remove()]), tiny.latents(pipe)
    opened = [row[0].opened for row in output.gates]
    assert opened == [score == max(scores) for score in scores]
    assert sum(opened) == 1
    assert [not torch.equal(a, b) for a, b in zip(output.images, plain, strict=True)] == opened


def test_a_fit_repeats_exactly_and_leaves_no_trace(fitted, tmp_path):
    pipe, concept = fitted
    before, processors, state = tiny.latents(pipe), tiny.processors(pipe), torch.get_rng_state()
    tiny.fit(pipe).save(tmp_path / "again")
    assert torch.equal(torch.get_rng_state(), state)
    edited = [
        tiny.latents(pipe, edits=[c.remove(gate=False), c.add()]) for c in (concept, Concept.load(tmp_path / "again"))
    ]
    assert torch.equal(*edited)
    assert torch.equal(tiny.latents(pipe), before)
    assert tiny.processors(pipe) == processors


@pytest.mark.parametrize("method", ["ot", "adapter"])
def test_trained_methods_fit_and_edit(fitted, method):
    pipe, _ = fitted
    start, trained = (tiny.fit(pipe, method=method, training={"steps": steps}) for steps in (0, 3))
    assert trained.checks.loss_before == start.checks.loss_after != trained.checks.loss_after
    options, rows = guidance(pipe, True)
    assert changed(pipe, [trained.remove(gate=False)], **options) == 4 * rows
    assert all(p.requires_grad and p.grad is None for p in tiny.denoiser(pipe).parameters())


def test_a_pair_meets_the_same_queries_at_every_image_site(fitted):
    pipe, _ = fitted
    same = []

    def observe(site, seen, _):
        if site != POOLED and not site.endswith(TEXT):
            same.append(torch.allclose(seen.inputs[::2], seen.inputs[1::2], atol=1e-6, rtol=0))

    for paired in (True, False):
        same.clear()
        with torch.no_grad():
            list(Capture(probe(pipe), 0).run([*tiny.PAIRS[0], *tiny.PAIRS[1]], observe, paired=paired))
        assert all(same) == paired


def test_a_fit_decodes_and_times_as_the_stock_call_does(fitted):
    pipe, _ = fitted
    looking = probe(pipe)
    call, times = looking.first, []
    with looking.denoiser.intercepted(lambda call, run: times.append(float(call.time[0])) or run(call)):
        tiny.call(pipe, "rain", **guidance(pipe, False)[0])
    assert times == pytest.approx(pipe.scheduler.timesteps.tolist(), abs=0.01)
    assert looking.decode(call.latents).shape == (1, 3, *[tiny.generation(pipe)["height"]] * 2)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if not name.startswith("pixart")])
def test_the_stock_loader_reproduces_an_exported_edit(family, tmp_path):
    pipe = tiny.build(family)
    edit = tiny.fit(pipe).remove(1.5)
    pipe.export_lora(edit, tmp_path / "lora.safetensors", generation=tiny.generation(pipe))
    with torch.no_grad():
        looking = probe(pipe)
        denoiser, call = looking.denoiser, looking.first
        plain, wanted = (denoiser.predict(call, denoiser.taps(call, Move(x))) for x in ({}, convert(looking, edit)[0]))
        pipe.load_lora_weights(tmp_path, weight_name="lora.safetensors")
        assert (denoiser.output(call) - wanted).norm() < 0.02 * (plain - wanted).norm()


def test_text_tokens_align_around_the_concept():
    assert align((1, 2, 9, 9, 3, 0), (1, 2, 3, 0, 0, 0), to_padding=False) == [0, 1, 2, 2, 2, 3]
    assert align((1, 2, 9, 9, 3, 0), (1, 2, 3, 0, 0, 0), to_padding=True) == [0, 1, 5, 5, 2, 3]
    assert align((1, 7, 3), (1, 8, 3), to_padding=True) == [0, 1, 2]


def test_a_word_that_goes_matches_its_own_encoders_padding():
    present, absent = (1, 9, 2, 0, 0, 0, 5, 8, 6, 4, 4, 4), (1, 2, 0, 0, 0, 0, 5, 6, 4, 4, 4, 4)
    twins = align(present, absent, to_padding=True)
    assert (twins[present.index(9)], twins[present.index(8)]) == (5, 11)
    assert align((9, 7, 7, 7, 2, 0, 0), (7, 7, 7, 2, 0, 0, 0), to_padding=True)[0] == 6  # "2000" is no padding
    assert align((0, 0, 1, 9, 2, 3), (0, 0, 0, 1, 2, 3), to_padding=True)[3] == 2
    assert align((1, 9, 2, 3), (1, 2, 3), to_padding=True)[1] == 2


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_the_predicted_picture_is_the_stock_schedulers(prediction):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, clip_sample=False)
    scheduler.set_timesteps(4)
    output, x = torch.randn(2, 1, 5, 4, 4, generator=torch.Generator().manual_seed(0))
    expected = scheduler.step(output, 500, x).pred_original_sample
    torch.testing.assert_close(Schedule(scheduler).clean(output, x, torch.tensor([500])), expected)


@pytest.mark.parametrize("family", ["sd3", "flux", "flux2", "qwen", "z-image"])
def test_a_flow_models_predicted_picture_is_its_one_step_result(family):
    pipe, clean = tiny.build(family), []
    denoiser = probe(pipe).denoiser

    def both(call, run):
        if not clean:
            clean.append(None)
            clean[0] = denoiser.output(call)
        return run(call)

    stepped, step = [], pipe.scheduler.step
    pipe.scheduler.step = lambda *a, **k: stepped.append(step(*a, **k)) or stepped[-1]
    with denoiser.intercepted(both):
        tiny.call(pipe, "rain", num_inference_steps=1, **guidance(pipe, False)[0])
    torch.testing.assert_close(clean[0], stepped[0][0])


@pytest.mark.parametrize(("prediction", "channels"), [("epsilon", 4), ("v_prediction", 3), ("sample", 16)])
def test_the_edit_moves_held_out_predictions_to_the_counterfactual(prediction, channels):
    assert tiny.fit(tiny.build("sd", prediction=prediction, channels=channels)).checks.explained > 0.5
