"""Trained maps, adding, replacing, several concepts and export, by the exact judge: `python -m benchmarks.method`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from PIL import Image

from benchmarks.bench import TEN, Bench, Rows, distance, options, percent, prompts, table
from benchmarks.world.scenes import OBJECTS, STYLES
from benchmarks.world.trials import lacking, look_alikes, odd_prompts, showing
from ccs_diffusion.diagnostics import overlap
from ccs_diffusion.templates import swap

FOUR = ("dog", "car", "Van Gogh", "mosaic")
SWAPS = (("horse", "bicycle"), ("dog", "cat"), ("car", "apple"), ("Van Gogh", "mosaic"))
COUPLES = (("dog", "wolf"), ("horse", "zebra"), ("car", "bus"), ("dog", "car"), ("horse", "bus"), ("wolf", "zebra"))


def trained(bench: Bench) -> Rows:
    for name in TEN:
        trials = showing(name, bench.count, bench.seed)
        rests = [trial.without(name) for trial in trials]
        wanted = bench.unedited(rests)
        default = distance(bench.call(trials, [bench.fit(name).remove()]).images, wanted)
        for method in ("ot", "adapter"):
            concept = bench.fit(name, method=method)
            after, checks = bench.call(trials, [concept.remove()]).images, concept.checks
            row = {
                "remains %": bench.shown(after, name),
                "rest right %": bench.right(after, rests, but=name),
                "without it, right %": bench.right(wanted, rests),
                "distance, % of the default's": 100 * distance(after, wanted) / default,
                "held-out loss, % of the start's": 100 * checks.loss_after / checks.loss_before,
            }
            yield f"{name}, {method}", row


def adding(bench: Bench) -> Rows:
    """Every concept of the world, into prompts that have room for it: no style yet, or at most one object."""
    for name in (*OBJECTS, *STYLES):
        trials = showing(name, bench.count, bench.seed)
        after = bench.call([trial.without(name) for trial in trials], edits := [bench.fit(name).add()]).images
        row = {"shown %": bench.shown(after, name), "shown, and the rest right %": bench.right(after, trials)}
        row["named in the prompt, right %"] = bench.right(bench.unedited(trials), trials)
        yield name, row | {"named and added, right %": bench.right(bench.call(trials, edits).images, trials)}


def replacing(bench: Bench) -> Rows:
    for name, other in SWAPS:
        trials = showing(name, bench.count, bench.seed, avoid=[other])
        after = bench.call(trials, [bench.fit(name, replace_with=other).replace()]).images
        scenes = [t.scene.without(name) for t in trials]
        scenes = [
            replace(s, style=other) if other in STYLES else replace(s, objects=s.objects | {other}) for s in scenes
        ]
        seen = bench.judge.read(after)
        were = bench.judge.places(bench.unedited(trials), name)
        reworded = bench.unedited([swap(name, other, trial.prompt) for trial in trials])
        row = {
            "swapped %": percent(other in scene and name not in scene for scene in seen),
            "and the rest right %": percent(a == b for a, b in zip(seen, scenes, strict=True)),
        }
        for label, images in (("in the same place %", after), ("by swapping the word %", reworded)):
            row[label] = percent(bool(a & b) for a, b in zip(were, bench.judge.places(images, other), strict=True))
        yield f"{name} to {other}", row


def ten(bench: Bench) -> Rows:
    edits = [concept.remove() for concept in bench.fit_all(TEN)]
    others = lacking([other for name in TEN for other in (name, *look_alikes(name))], bench.count, bench.seed)
    same = {"unrelated, bit-identical %": fmean(bench.identical(x, edits) for x in (others, odd_prompts()))}
    for name in TEN:
        trials = showing(name, bench.count, bench.seed)
        after, rests = bench.call(trials, edits).images, [trial.without(*TEN) for trial in trials]
        yield name, {"remains %": bench.shown(after, name), "rest right %": bench.right(after, rests)} | same


def orthogonal(bench: Bench) -> Rows:
    """For each couple, the first is removed from pictures that show both, so its gate is open."""
    names = list(dict.fromkeys(name for couple in COUPLES for name in couple))
    for scheme, weight in (("joint", 0), ("joint", 0.5), ("joint", 1), ("gram-schmidt", 1)):
        concepts = bench.fit_all(names, orthogonalise=scheme, orthogonality=weight)
        overlaps, interference = overlap(concepts), bench.pipe.interference(concepts)
        for group, couples in (("look-alikes", COUPLES[:3]), ("unrelated", COUPLES[3:])):
            rows = []
            for first, second in [*couples, *(couple[::-1] for couple in couples)]:
                i, j = names.index(first), names.index(second)
                trials = showing(first, bench.count // 4, bench.seed, beside=second)
                after = bench.call(trials, [concepts[i].remove()]).images
                rows.append(
                    {
                        "overlap %": 100 * float(overlaps[i, j]),
                        "interference %": 100 * float(interference[i, j]),
                        "remains %": bench.shown(after, first),
                        "the other is lost %": 100 - bench.shown(after, second),
                    }
                )
            yield f"{scheme} {weight}, {group}", {key: fmean(row[key] for row in rows) for key in rows[0]}


def lora(bench: Bench) -> Rows:
    others = lacking([other for name in FOUR for other in (name, *look_alikes(name))], bench.count, bench.seed)
    trials = {name: {"with": showing(name, bench.count, bench.seed), "unrelated": others} for name in FOUR}
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        bench.pipe.save_pretrained(folder / "model")
        measured = {n: bench.pipe.export_lora(bench.fit(n).remove(), folder / f"{n}.safetensors") for n in FOUR}
        texts = {name: {which: prompts(x) for which, x in sets.items()} for name, sets in trials.items()}
        job = {"prompts": texts, "seed": 1000 * bench.seed, "settings": bench.settings}
        (folder / "job.json").write_text(json.dumps(job))
        subprocess.run([sys.executable, "-P", Path(__file__).with_name("stock_lora.py"), folder], check=True)
        for name, sets in trials.items():
            after, unrelated = ([Image.open(folder / f"{name} {x} {i}.png") for i in range(bench.count)] for x in sets)
            row = {
                "remains %": bench.shown(after, name),
                "rest right %": bench.right(after, sets["with"], but=name),
                "unrelated right %": bench.right(unrelated, others),
                "unedited %": bench.right(bench.unedited(others), others),
                "explained %": 100 * measured[name].explained,
                "by the edit %": 100 * measured[name].explained_by_edit,
                "drift %": 100 * measured[name].drift,
            }
            yield name, row


def main() -> None:
    parts = {f.__name__: f for f in (trained, adding, replacing, ten, orthogonal, lora)}
    bench, args = options(__doc__, parts, "short")
    for part in args.parts:
        table(part.title(), parts[part](bench), mean=part != "orthogonal")


if __name__ == "__main__":
    main()
