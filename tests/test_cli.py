import json
import subprocess
import sys

import pytest
from PIL import Image

from ccs_diffusion.cli import main


def ccs(*args):
    return main([str(arg) for arg in args])


@pytest.mark.parametrize("command", [[], ["fit"], ["generate"]])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "ccs_diffusion", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "usage:" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr


def test_fit_inspect_generate_score(tmp_path, capsys):
    file, before, after = tmp_path / "dog.safetensors", tmp_path / "before", tmp_path / "after"
    assert ccs("fit", "dog", "--model", "demo", "--keep", "wolf", "--out", file) == 0
    capsys.readouterr()
    assert ccs("inspect", file) == 0
    assert "wolf: 0% false alarms" in capsys.readouterr().out

    generate = ("generate", "a dog on a beach", "a robot", "--model", "demo", "--steps", 12, "--seed", 4)
    assert ccs(*generate, "--out", before) == 0
    assert ccs(*generate, "--out", after, "--remove", file) == 0
    records = [json.loads(line) for line in (after / "images" / "metadata.jsonl").read_text().splitlines()]
    assert [(record["seed"], record["edits"][0]["opened"]) for record in records] == [(4, True), (5, False)]
    assert len({(out / "images" / "000001.png").read_bytes() for out in (before, after)}) == 1

    capsys.readouterr()
    assert ccs("score", before, after, "--concept", "dog", "--original", before, "--original", before, "--json") == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["presence"] > 0.5 for row in rows] == [True, False, False, False]
    assert [row["likeness"] > 99.9 for row in rows] == [True, True, False, True]
    assert rows[2]["fidelity"] > rows[0]["fidelity"]

    assert ccs(*generate, "--out", after) == 2
    assert "holds a batch with other edits" in capsys.readouterr().err

    options = ("--model", "demo", "--steps", 4, "--count", 8, "--out", tmp_path / "report")
    assert ccs("evaluate", file, "--wording", "puppy", *options) == 0
    assert "Verdict: good" in capsys.readouterr().out
    assert ccs("export", file, "--out", file) == 2
    assert ccs("export", file, "--out", tmp_path / "lora.safetensors") == 0
    assert "The LoRA explains 9" in capsys.readouterr().out


def test_several_concepts_from_a_list(tmp_path, capsys, judge):
    (tmp_path / "list.csv").write_text("name;kind;replace with\nhorse;object;bicycle\nmosaic;style;\n")
    file, model = tmp_path / "two.safetensors", ("--model", "demo", "--steps", 10)
    assert ccs("fit", "--concepts", tmp_path / "list.csv", "--out", file, *model) == 0
    assert ccs("inspect", file, "--plot", tmp_path / "plot.png", "--heat", "a $horse$", *model) == 0
    assert "Interference" in capsys.readouterr().out
    assert Image.open(tmp_path / "plot.png").height > 1000
    for action, name, drawn in (
        ("--replace", "horse", ({"bicycle"}, None)),
        ("--add", "mosaic", ({"horse"}, "mosaic")),
    ):
        assert (
            ccs("generate", "a horse in the snow", action, file, "--only", name, "--out", tmp_path / name, *model) == 0
        )
        [scene] = judge.read([Image.open(tmp_path / name / "images" / "000000.png")])
        assert (scene.objects, scene.style) == drawn


def test_a_dry_run_prints_only_the_pictures_and_loads_nothing(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,seed\nNA,5\nb,\n")
    command = ["-m", "ccs_diffusion", "generate", "--model", "absent", "--prompts", "p.csv", "--out", "o", "--dry-run"]
    done = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True, cwd=tmp_path)
    assert [(x["prompt"], x["seed"]) for x in map(json.loads, done.stdout.splitlines())] == [("NA", 5), ("b", 1)]
    assert "torch" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["p.csv"]


def test_demo(tmp_path, capsys):
    assert ccs("demo", "--steps", 8, "--out", tmp_path / "sheet.png") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    presence = [float(words[1]) for words in lines if words[:1] in (["before"], ["after"])]
    assert [x > 0.5 for x in presence] == [True, False, True, False]
    assert lines.count(["unrelated", "the", "very", "same", "pixels"]) == 2
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width > 800


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspect", "absent.safetensors"], "no concept file"),
        (["fit", "", "--model", "demo", "--out", "x"], "name is empty"),
        (["fit", "dog", "--model", "demo", "--out", "x", "--pair", "a", "a"], "identical"),
        (["fit", "dog", "--model", ".", "--out", "x"], "model_index.json"),
        (["generate", "a", "--model", "demo", "--out", "x", "--set", "stepz=3"], "no argument `stepz`"),
        (["generate", "a", "--model", "demo", "--out", "x", "--steps", "0"], "number of steps"),
        (["generate", "a", "--model", "demo", "--out", "x", "--device", "abacus"], "cannot be used"),
        (["score", "absent.png", "--concept", "dog"], "does not exist"),
    ],
)
def test_a_mistake_gives_one_message(args, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(args) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("ccs: error:")
    assert message in line
    assert not list(tmp_path.iterdir())


def test_bench_compares_methods_and_resumes(tmp_path, capsys):
    command = ("bench", "dog", "--model", "demo", "--methods", "paired", "uce", "negative", "--count", 4, "--steps", 4)
    assert ccs(*command, "--out", tmp_path) == 0
    first, written = capsys.readouterr().out, {path: path.stat().st_mtime for path in tmp_path.glob("work/**/*.png")}
    methods = json.loads((tmp_path / "bench.json").read_text())["methods"]
    assert methods["paired"]["figures"]["removal"]["value"] == 1
    assert (
        methods["paired"]["figures"]["unrelated_identical"]["value"]
        > methods["uce"]["figures"]["unrelated_identical"]["value"]
    )
    assert ccs(*command, "--out", tmp_path) == 0
    assert capsys.readouterr().out == first
    assert written == {path: path.stat().st_mtime for path in tmp_path.glob("work/**/*.png")}
