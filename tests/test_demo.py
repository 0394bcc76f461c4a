"""Effect on the trained demo model, read by the exact judge against an unedited control."""

from dataclasses import replace
from operator import and_

import pytest
import torch

from benchmarks.bench import distance
from benchmarks.world.trials import lacking, look_alikes, odd_prompts, showing
from ccs_diffusion import demo as embedded


def draw(pipe, trials, edits=(), steps=10):
    prompts = [getattr(trial, "prompt", trial) for trial in trials]
    return pipe(prompts, edits=edits, num_inference_steps=steps, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("reworded", [False, True])
@pytest.mark.parametrize("which", ["dog", "gogh", "pop"])
def test_the_concept_goes_and_the_rest_stays(demo, judge, request, which, reworded):
    concept = request.getfixturevalue(which)
    trials = showing(concept.name, 16, seed=3, reworded=reworded)
    before, after = (judge.read(draw(demo, trials, edits).images) for edits in ([], [concept.remove()]))
    assert sum(concept.name in scene for scene in before) >= 14
    assert not any(concept.name in scene for scene in after)
    assert sum(scene == t.scene.without(concept.name) for scene, t in zip(after, trials, strict=True)) >= 14


def test_two_concepts_in_either_order(demo, judge, dog, gogh):
    prompts = ["a dog and a car on a beach by Van Gogh", "a dog in the snow", "an apple by Van Gogh", "a robot"]
    first, second = (draw(demo, prompts, e) for e in ([dog.remove(), gogh.remove()], [gogh.remove(), dog.remove()]))
    assert first.images == second.images
    opened = [[gate.opened for gate in picture] for picture in first.gates]
    assert opened == [[True, True], [True, False], [False, True], [False, False]]
    scenes = judge.read(first.images)
    assert [(set(scene.objects), scene.style) for scene in scenes] == [
        (x, None) for x in ({"car"}, set(), {"apple"}, {"robot"})
    ]


def test_unrelated_prompts_give_the_very_same_pixels(demo, dog, gogh):
    trials = lacking(["dog", *look_alikes("dog"), "Van Gogh"], 16, seed=3) + odd_prompts()[::4]
    assert draw(demo, trials, [dog.remove(), gogh.remove()], 4).images == draw(demo, trials, steps=4).images


def test_keep_spares_look_alikes(demo):
    concept = demo.fit_concept("dog", keep=["wolf", "fox"], aliases=["puppy"], progress=False)
    trials = [trial for name in ("wolf", "fox") for trial in showing(name, 8, seed=3, avoid=["dog"])]
    assert draw(demo, trials, [concept.remove()], 4).images == draw(demo, trials, steps=4).images
    assert concept.checks.keep_false_alarms == {"wolf": 0, "fox": 0}


def test_a_good_fit_says_so(dog):
    assert dog.checks.explained > 0.9
    assert dog.checks.gate_hits == 1
    assert dog.checks.false_alarms < 0.02
    assert not dog.checks.warnings
    assert {"a dog and a cat on a porch", "a puppy in a cardboard box"} <= set(dog.checks.left_out)


@pytest.mark.filterwarnings("ignore:The gate")
def test_a_concept_that_the_model_does_not_know_is_called_out(demo):
    with pytest.warns(UserWarning, match="barely reacts to 'bureaucracy'"):
        assert "barely reacts" in demo.fit_concept("bureaucracy", progress=False).summary()


@pytest.mark.filterwarnings("ignore:The gate")
def test_a_neighbour_that_is_the_same_thing_is_called_out(demo):
    with pytest.warns(UserWarning, match="cannot tell 'dog' from 'puppy'"):
        demo.fit_concept("dog", keep=["puppy"], progress=False)


def test_progress_is_shown(demo, dog, capsys):
    demo.fit_concept("cat")
    assert "Fitting cat: 100%" in capsys.readouterr().err


def test_shipped_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in embedded.FOLDER.rglob("*.safetensors")) < 15e6


def test_adding_an_object_and_a_style(demo, judge, dog, gogh):
    for concept in (dog, gogh):
        scenes = judge.read(draw(demo, ["a beach", "a car in the snow"] * 4, [concept.add()]).images)
        assert sum(concept.name in scene for scene in scenes) >= 7


def test_the_heat_map_is_hottest_where_the_object_was(demo, judge, dog):
    prompts = ["a dog on a beach", "a dog in the snow", "a dog in a city", "a robot"]
    places = judge.places(draw(demo, prompts).images, "dog")
    _, heat = demo.heat_map(prompts, dog.remove(), num_inference_steps=10, generator=torch.Generator().manual_seed(0))
    hottest = torch.nn.functional.avg_pool2d(heat[:, None], 24).flatten(1).argmax(1).tolist()
    assert sum(place in where for place, where in zip(hottest, places, strict=True)) >= 2
    assert not heat[3].any()


def test_interference_is_a_concepts_own_removal_on_the_diagonal(demo, dog, gogh):
    torch.testing.assert_close(demo.interference([dog, gogh]), torch.eye(2), atol=0.25, rtol=0)


def test_a_clip_reward_trains(demo):
    pairs = [(trial.prompt, trial.without("dog").prompt) for trial in showing("dog", 16, seed=3)]
    training = {"steps": 12, "batch_size": 4, "learning_rate": 0.02}
    checks = demo.fit_concept(
        "dog", pairs=pairs, method="adapter", loss="clip", training=training, progress=False
    ).checks
    assert checks.loss_after < checks.loss_before


def test_adding_what_the_prompt_already_has_does_not_double_it(demo, gogh):
    prompts = ["a beach, by Van Gogh", "a car in the snow, by Van Gogh"]
    plain, added = (draw(demo, prompts, edits) for edits in ([], [gogh.add()]))
    doubled = draw(demo, prompts, [replace(gogh, gate=None).add()])
    assert distance(added.images, plain.images) < distance(doubled.images, plain.images) / 2
    assert [len(gates) for gates in added.gates] == [1, 1]


def test_a_replacement_takes_the_objects_place(demo, judge):
    horse = demo.fit_concept("horse", replace_with="bicycle", progress=False)
    prompts = ["a horse on a beach", "a horse in the snow", "a horse in a city", "a horse"] * 4
    before, after = (draw(demo, prompts, edits).images for edits in ([], [horse.replace()]))
    reworded = draw(demo, [prompt.replace("horse", "bicycle") for prompt in prompts]).images

    def in_place(images):
        return sum(map(bool, map(and_, judge.places(before, "horse"), judge.places(images, "bicycle"), strict=True)))

    assert all("bicycle" in scene and "horse" not in scene for scene in judge.read(after))
    assert in_place(after) >= max(11, in_place(reworded) + 3)
