"""What the quality benchmarks share: the two trained models, their ways of sampling, and tables."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from benchmarks import DEVICE, joint
from benchmarks.world.judge import Judge
from benchmarks.world.scenes import STYLES
from benchmarks.world.trials import Trial
from ccs_diffusion import CCSPipeline, Concept, Edit

type Rows = Iterator[tuple[str, dict[str, float]]]

SAMPLING = {
    "guided": {"num_inference_steps": 30, "guidance_scale": 7.5},
    "short": {"num_inference_steps": 12, "guidance_scale": 7.5},
    "quick": {"num_inference_steps": 4, "guidance_scale": 0.0},
    "joint": joint.GENERATION,
}
OBJECTS = ("dog", "horse", "car", "apple")
TESTED_STYLES = ("Van Gogh", "mosaic", "pencil sketch", "pop art")
TEN = (*OBJECTS, "robot", "guitar", *TESTED_STYLES)


def kind(name: str) -> Any:
    return "style" if name in STYLES else "object"


class Bench:
    def __init__(self, sampling: str, seed: int, count: int) -> None:
        self.settings, self.seed, self.count, self.judge = SAMPLING[sampling], seed, count, Judge.load()
        self.pipe = (
            CCSPipeline.from_pipe(joint.pipeline()) if sampling == "joint" else CCSPipeline.from_pretrained("demo")
        )
        self.pipe.to(DEVICE).set_progress_bar_config(disable=True)
        self.fitting: dict[str, Any] = {"progress": False, "generation": self.settings if sampling == "joint" else {}}
        self._unedited: dict[tuple[str, ...], list[Image]] = {}

    def fit(self, name: str, **options: Any) -> Concept:
        return self.pipe.fit_concept(name, kind(name), **self.fitting | options)

    def fit_all(self, names: Sequence[str], **options: Any) -> list[Concept]:
        return self.pipe.fit_concepts([(name, kind(name)) for name in names], **self.fitting | options)

    def call(self, trials: Sequence[Trial | str], edits: Sequence[Edit] = (), **options: Any) -> Any:
        """Picture i of every call has the same seed."""
        generators = [torch.Generator().manual_seed(1000 * self.seed + i) for i in range(len(trials))]
        return self.pipe(list(prompts(trials)), generator=generators, edits=edits, **self.settings | options)

    def unedited(self, trials: Sequence[Trial | str]) -> list[Image]:
        if prompts(trials) not in self._unedited:
            self._unedited[prompts(trials)] = self.call(trials).images
        return self._unedited[prompts(trials)]

    def shown(self, images: Sequence[Image], name: str) -> float:
        return percent(name in scene for scene in self.judge.read(images))

    def right(self, images: Sequence[Image], trials: Sequence[Trial], but: str = "") -> float:
        """Pictures with exactly the objects, setting and style asked for, leaving one concept aside."""
        scenes = self.judge.read(images)
        return percent(s.without(but) == t.scene.without(but) for s, t in zip(scenes, trials, strict=True))

    def identical(self, trials: Sequence[Trial | str], edits: Sequence[Edit]) -> float:
        pairs = zip(self.call(trials, edits).images, self.unedited(trials), strict=True)
        return percent(a.tobytes() == b.tobytes() for a, b in pairs)


def prompts(trials: Iterable[Trial | str]) -> tuple[str, ...]:
    return tuple(trial if isinstance(trial, str) else trial.prompt for trial in trials)


def options(
    description: str | None,
    parts: Iterable[str],
    sampling: str = "guided",
    *,
    default: Sequence[str] = (),
    count: int = 64,
    together: Sequence[int] = (),
) -> tuple[Bench, Namespace]:
    arguments = ArgumentParser(description=description)
    arguments.add_argument("parts", nargs="*", choices=list(parts), help="default: all")
    arguments.add_argument("--sampling", choices=SAMPLING, default=sampling)
    arguments.add_argument("--seed", type=int, default=7, help="of prompts and noise; the defaults were chosen on 1")
    arguments.add_argument("--count", type=int, default=count, help="prompts per concept")
    if together:
        arguments.add_argument("--together", type=int, nargs="*", default=together, help="numbers of concepts at once")
    args = arguments.parse_args()
    args.parts = args.parts or list(default or parts)
    return Bench(args.sampling, args.seed, args.count), args


def percent(flags: Iterable[bool]) -> float:
    return 100 * fmean(flags)


def distance(first: Sequence[Image], second: Sequence[Image]) -> float:
    """The mean over pictures of the RMS difference in 8-bit values."""
    squares = (np.stack(first).astype(float) - np.stack(second)) ** 2
    return float(np.sqrt(squares.mean((1, 2, 3))).mean())


def table(title: str, rows: Iterable[tuple[str, dict[str, float]]], mean: bool = True, digits: int = 1) -> None:
    """Print Markdown, each row as soon as it is measured."""
    seen: list[dict[str, float]] = []

    def line(label: str, row: dict[str, float]) -> None:
        print(f"| {label} | " + " | ".join(f"{value:.{digits}f}" for value in row.values()) + " |", flush=True)

    for label, row in rows:
        if not seen:
            print(f"\n| {title} | {' | '.join(row)} |\n|---|{'--:|' * len(row)}")
        seen.append(row)
        line(label, row)
    if mean:
        line("**mean**", {key: fmean(row[key] for row in seen) for key in seen[0]})
