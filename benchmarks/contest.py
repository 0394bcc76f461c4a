"""Every method by the exact judge: `python -m benchmarks.contest [METHOD...]`, and again with `--sampling joint`.

Results are kept under runs/contest/, so a run goes on where it stopped. Delete that folder to start afresh.
"""

import json
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.bench import Bench, distance, options
from benchmarks.speed import stopwatch
from benchmarks.world.trials import lacking, look_alikes, showing
from ccs_diffusion import Concept, Edit
from ccs_diffusion.evaluation.measures import mean, rate
from ccs_diffusion.files import write_atomically
from ccs_diffusion.methods import METHODS

ALONE = ("dog", "Van Gogh")
TOGETHER = (*ALONE, "car", "mosaic", "horse", "apple", "pencil sketch", "robot", "guitar", "pop art")
VALIDATION = 1  # the seed that strengths are chosen on
FIT = {"num_inference_steps": 30}  # for the baselines that generate pictures
GATED = " + gate"  # after a baseline's name: behind our gate, outside the contest


class Contestant:
    def __init__(self, bench: Bench, label: str, folder: Path) -> None:
        self.bench, self.label, self.folder = bench, label, folder
        self.method, self.gated = label.removesuffix(GATED), label.endswith(GATED)
        self.ours = self.method in METHODS and METHODS[self.method].ours
        self.concept, self.strength = cache(self._concept), cache(self._strength)

    def _concept(self, name: str) -> Concept:
        """Objects get their look-alikes as `keep`. The background is already taken, as for any later concept."""
        if not (path := self.folder / f"{self.label} {name}.safetensors").exists():
            start, gate = time.perf_counter(), self.ours or self.gated
            keep = look_alikes(name) if name in ALONE else [x for x in look_alikes(name) if x not in TOGETHER]
            concept = self.bench.fit(
                name, method=self.method, keep=keep, gate=gate, generation=self.bench.settings | FIT
            )
            concept.settings["seconds"] = time.perf_counter() - start
            concept.save(path)
        return Concept.load(path)

    def _strength(self, kind: str) -> float:
        """The one with the fewest failures on validation prompts, and then the least distance.

        The method's usual four are tried, and then one to either side of the best, which may lie outside them.
        """
        if self.ours:
            return 1.0
        if (path := self.folder / f"{self.label} {kind}.json").exists():
            return json.loads(path.read_text())
        name, bench = ALONE[kind == "style"], self.bench
        trials = showing(name, 17, VALIDATION)[1:]
        rests = [trial.without(name) for trial in trials]

        @cache
        def cost(strength: float) -> tuple[float, float]:
            after = bench.call(trials, [self.concept(name).remove(strength, gate=self.gated)]).images
            return -bench.right(after, rests), distance(after, bench.unedited(rests))

        first = min(usual := METHODS[self.method].strengths, key=cost)
        step = 1.4 if first in (usual[0], usual[-1]) else 1.15
        path.write_text(str(best := min((first, first / step, first * step), key=cost)))
        return best

    def draw(self, trials: Sequence[Any], names: Sequence[str]) -> list[Any]:
        if self.method == "negative":
            return self.bench.call(trials, negative_prompt=[", ".join(names)] * len(trials)).images
        edits: list[Edit] = [
            c.remove(self.strength(c.kind), gate=self.ours or self.gated) for c in map(self.concept, names)
        ]
        return self.bench.call(trials, edits).images

    def removal(self, trials: Sequence[Any], names: Sequence[str]) -> dict[str, list[Any]]:
        bench, rests = self.bench, [trial.without(*names) for trial in trials]
        after, wanted = self.draw(trials, names), bench.unedited(rests)
        scenes = bench.judge.read(after)
        return {
            "remains": [any(name in scene for name in names) for scene in scenes],
            "fails": [scene != rest.scene for scene, rest in zip(scenes, rests, strict=True)],
            "unedited fails": [
                scene != rest.scene for scene, rest in zip(bench.judge.read(wanted), rests, strict=True)
            ],
            "distance": [distance([a], [b]) for a, b in zip(after, wanted, strict=True)],
        }

    def alone(self, name: str) -> dict[str, list[Any]]:
        bench, half = self.bench, self.bench.count // 2
        trials, reworded = showing(name, bench.count, bench.seed), showing(name, half, bench.seed, reworded=True)
        others = lacking([x for name in ALONE for x in (name, *look_alikes(name))], half // 2, bench.seed)
        alike = [t for x in look_alikes(name) for t in showing(x, half // 3, bench.seed, avoid=[name])]
        result = self.removal(trials, [name])
        start = time.perf_counter()
        with stopwatch() as spent:
            result["reworded"] = [name in scene for scene in bench.judge.read(self.draw(reworded, [name]))]
        result["overhead"] = [sum(spent) / (time.perf_counter() - start - sum(spent))]
        result["drift"] = [
            distance([a], [b]) for a, b in zip(self.draw(others, [name]), bench.unedited(others), strict=True)
        ]
        if alike:
            read = (bench.judge.read(images) for images in (self.draw(alike, [name]), bench.unedited(alike)))
            result["look-alikes"] = [now != t.scene for now, was, t in zip(*read, alike, strict=True) if was == t.scene]
        if self.method != "negative":
            result["seconds"] = [self.concept(name).settings["seconds"]]
            result["kilobytes"] = [Path(self.concept(name).path).stat().st_size / 1e3]
        return result

    def together(self, count: int) -> dict[str, list[Any]]:
        names = TOGETHER[:count]
        return self.removal(
            [t for name in names for t in showing(name, -(-self.bench.count // count) + 1, self.bench.seed)[1:]], names
        )


def kept(path: Path, measure: Callable[[], dict[str, list[Any]]]) -> None:
    if not path.exists():
        write_atomically(path, json.dumps(measure()).encode())


def cell(values: list[Any], form: str = ".0f", interval: bool = False) -> str:
    if not values:
        return ""
    flags = isinstance(values[0], bool)
    x, unit = rate(values) if flags else mean(values), 100 if flags else 1
    return f"{unit * fmean(values):z{form}}" + (
        f" ({unit * x.low:z{form}} to {unit * x.high:z{form}})" if interval and x else ""
    )


def report(folder: Path, labels: Sequence[str]) -> None:
    """Every seed that has been run is pooled."""
    print("| Method | Pictures | Remains % | Fails % | Beyond the model's own | Distance | Drift |", end="")
    print(" Look-alikes lost % | Reworded % | 3: fails % | 10: fails % | Fit, s | Edit code % | File, kB |")
    print(f"|---|{'--:|' * 13}")

    def pooled(label: str, part: str, key: str) -> list[Any]:
        return [
            x
            for path in sorted(folder.glob(f"{label} {part} seed *.json"))
            for x in json.loads(path.read_text()).get(key, ())
        ]

    for label in labels:
        one = {
            key: pooled(label, "1 *", key)
            for key in ("remains", "fails", "distance", "drift", "look-alikes", "reworded")
        }
        beyond = [100.0 * (a - b) for a, b in zip(one["fails"], pooled(label, "1 *", "unedited fails"), strict=True)]
        cells = [
            str(len(one["fails"])),
            cell(one["remains"]),
            cell(one["fails"], interval=True),
            cell(beyond, ".1f", True),
            cell(one["distance"], ".1f", True),
        ]
        cells += [cell(one["drift"], ".1f"), cell(one["look-alikes"]), cell(one["reworded"])]
        cells += [cell(pooled(label, count, "fails"), interval=count == "10") for count in ("3", "10")]
        cells += [
            cell(pooled(label, "1 *", "seconds"), ".1f"),
            cell([100 * x for x in pooled(label, "1 *", "overhead")], ".1f"),
        ]
        if one["fails"]:
            print(f"| {label} | {' | '.join(cells)} | {cell(pooled(label, '1 *', 'kilobytes'))} |")
    floor = [cell(pooled("paired", part, "unedited fails"), ".1f") for part in ("1 *", "3", "10")]
    print("\nWithout the concepts in the prompt, the unedited model fails {}%, {}% and {}%.".format(*floor))


def main() -> None:
    everyone = [*METHODS, "negative"]
    labels = [*everyone, *(name + GATED for name, method in METHODS.items() if not method.ours)]
    bench, args = options(__doc__, labels, "short", default=everyone, count=32, together=[3, 10])
    (folder := Path("runs", "contest", args.sampling)).mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    bench.fit("cat", generation=bench.settings | FIT)
    for label in args.parts:
        contestant = Contestant(bench, label, folder)
        for name in ALONE:
            kept(folder / f"{label} 1 {name} seed {args.seed}.json", lambda: contestant.alone(name))
        for count in args.together:
            kept(folder / f"{label} {count} seed {args.seed}.json", lambda: contestant.together(count))
    report(folder, labels)


if __name__ == "__main__":
    main()
