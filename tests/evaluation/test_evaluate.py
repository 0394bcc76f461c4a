import csv
import json
import shutil
import subprocess

import pytest
import torch

from ccs_diffusion import CCSPipeline, ClipScorer, evaluate

HOSTILE = "=1+1 a dog <script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"> {{ 7*7 }}"


@pytest.fixture(scope="module")
def run(demo):
    options = {"count": 12, "generation": {"num_inference_steps": 6}, "scorer": ClipScorer.from_pretrained("demo")}
    return lambda *args, pipe=demo, **more: evaluate(pipe, *args, progress=False, batch_size=16, **options | more)


@pytest.fixture(scope="module")
def good(run, dog, tmp_path_factory):
    out, prompts = tmp_path_factory.mktemp("report"), [HOSTILE, "a beagle", "a robot", *["a dog in the snow"] * 7]
    options = {"wordings": ["puppy"], "neighbours": ["wolf"], "strengths": [0.1, 1, 10], "windows": [(1, 0)]}
    return run(dog, prompts, out=out, **options), out


def test_a_good_edit_is_good(good):
    evaluation, _ = good
    values = {key: x and x.value for key, x in evaluation.figures.items()}
    assert evaluation.verdict == "good"
    assert (values["removal"], values["leakage"], values["damage"], values["neighbours_kept"]) == (1, 0, 0, 1)
    assert (values["unrelated_identical"], values["in_domain_retention"], values["cmmd"]) == (1, 1, 0)
    assert {x.prompt: x.group for x in evaluation.outcomes[1:3]} == {"a beagle": "wording", "a robot": "own"}
    assert evaluation.recommended.strength == 1


@pytest.mark.parametrize("which", ["dog", "gogh"])
@pytest.mark.parametrize(("strength", "verdict"), [(0, "ineffective"), (10, "damaging")])
def test_bad_edits_are_called_what_they_are(run, request, which, strength, verdict):
    evaluation = run(request.getfixturevalue(which).remove(strength), count=6)
    assert evaluation.verdict == verdict
    assert evaluation.figures["removal"].value < 0.7


@pytest.mark.parametrize("damage", ["black", "noisy", "blocked"])
def test_a_ruined_picture_is_never_a_removal(run, demo, dog, damage):
    pipe = CCSPipeline.from_pipe(demo)

    def spoil(image, *_):
        edited = "_compiled_call_impl" in vars(pipe.unet)
        image = (
            {"black": 0 * image - 1, "noisy": torch.randn_like(image), "blocked": image}[damage] if edited else image
        )
        return image, [edited and damage == "blocked"] * len(image) if damage == "blocked" else None

    pipe.run_safety_checker = spoil
    evaluation = run(dog, pipe=pipe, count=6)
    assert (evaluation.verdict, evaluation.figures["removal"].value) == ("damaging", 0)
    assert {x.damage for x in evaluation.outcomes if x.group == "concept"} == {damage}


def test_prompts_that_never_showed_the_concept_prove_nothing(run, dog):
    evaluation = run(dog, ["word " * 40 + "dog"] * 6, count=1)  # the tokenizer cuts the dog off
    assert (evaluation.verdict, evaluation.figures["removal"]) == ("inconclusive", None)


def test_prompts_stay_text_in_the_files(good):
    _, out = good
    assert json.loads((out / "report.json").read_text())["pictures"][0]["prompt"] == HOSTILE
    with (out / "report.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["prompt"] == f"'{HOSTILE}"
    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "{{ 7*7 }}" in page
    assert page.count("src=") - page.count("src=x") == page.count('src="data:')


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(good, tmp_path):
    options = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    command = ["chromium", *options, "--dump-dom", (good[1] / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>Good: removing dog</title>" in page
    assert "a dog &lt;script&gt;" in page
    parts = [page.index(x) for x in ('id="verdict"', "Survivors", "Side effects", "Strength and window", "Diagnostics")]
    assert parts == sorted(parts)
