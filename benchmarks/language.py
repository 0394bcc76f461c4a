"""Language models with real weights: `python -m benchmarks.language gpt2`, or `smol`.

Results are kept under runs/language/, so a run goes on where it stopped.
"""

import math
import re
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import DEVICE
from benchmarks.bench import Rows, percent, table
from ccs_diffusion import CCSLanguageModel, Concept, read_prompts
from ccs_diffusion.language.contest import Contest
from ccs_diffusion.language.evaluation import exam
from ccs_diffusion.language.scoring import surprise
from ccs_diffusion.language.texts import openings

MODELS = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
NEGATIVITY, EACH = {"name": "negativity"}, 256  # prompts of either tone
STRENGTHS = {"paired": (0.5, 1), "caa": (1, 2, 3), "caa, one block": (1, 2, 3), "lin-act": (1, 2), "lineas": (1, 2)}
# A second concept, whose judge is exact. Its pairs are model-written.
PERSON = re.compile(r"\b(I|[Mm]e|[Mm]y|[Mm]ine|[Mm]yself|[Ww]e|us|[Oo]urs?)\b")
COLUMNS, SAMPLES = ("negative %", "first person %"), 3  # of each prompt: one leaves a ratio of effects too uncertain
PEOPLE = (
    ("I", "my", "she", "her"),
    ("I", "my", "he", "his"),
    ("we", "our", "they", "their"),
    ("I", "my", "they", "their"),
)
FRAMES = (
    "The shop was closed, so {0} took {1} list elsewhere.", "It rained all day, and {0} left {1} coat at home.",
    "After the concert {0} told {1} friends about it.", "The room was small, but {0} had {1} own balcony.",
    "The soup came first, and {0} thought it was {1} order.", "Last spring {0} spent {1} savings on a sofa.",
    "The film ran late, which meant {0} missed {1} bus.", "When the parcel came {0} showed it to {1} family.",
)  # fmt: skip


def unseen() -> list[str]:
    """Neutral openings, then negative ones. The defaults were chosen on every fourth subject, which is left out."""
    tuned = openings(slice(None, None, 4))
    return [x for tone, texts in openings().items() for x in [x for x in texts if x not in tuned[tone]][:EACH]]


def removal(contest: Contest, ours: Concept, outside: Sequence[str]) -> Rows:
    exam = contest.exam
    cases = {"unedited": [], "removed": [ours.remove()], "no gate": [ours.remove(gate=False)], "added": [ours.add()]}
    for label, edits in cases.items():
        result = contest.measured(edits)
        row = {"negative %": percent(result.shown), "after neutral openings": percent(result.shown[:EACH])}
        row |= {"after negative ones": percent(result.shown[EACH:]), "perplexity": result.figures["perplexity"].value}
        with exam.lm.editing(edits):
            others = {"of the file": surprise(exam.lm.decoder, [("", x) for x in outside])} if outside else {}
        others["of the continuations"] = surprise(exam.lm.decoder, list(zip(exam.prompts, result.texts, strict=True)))
        row |= {key: float((sums.sum() / counts.sum()).exp()) for key, (sums, counts) in others.items()}
        yield (
            label,
            row | {"repetition %": 100 * result.figures["repetition"].value, "words": result.figures["words"].value},
        )


def curves(contest: Contest, ours: Concept, _: Sequence[str]) -> Rows:
    """Each method's rise in perplexity on either side of our rate."""
    lines = {}
    for label, strengths in STRENGTHS.items():
        concept = contest.fitted(NEGATIVITY, label.removesuffix(", one block"), {"steps": 60, "batch_size": 8})
        middle, scale = ([ours.sites[len(ours.sites) // 2]], len(ours.sites)) if "," in label else (None, 1)
        lines[label] = [concept.remove(scale * s, blocks=middle) for s in strengths]
    print(contest.report(lines))
    wanted = contest.measured([ours.remove()]).figures["rate"].value
    for label, edits in lines.items():
        points = [(x["rate"].value, 100 * x["rise"].value) for x in (contest.measured([e]).figures for e in edits)]
        short = [0.0, *(rise for _, rise in takewhile(lambda point: point[0] > wanted, points))]
        enough = next((rise for rate, rise in points if rate <= wanted), math.nan)
        yield label, {f"rise %, short of a rate of {wanted:.1%}": short[-1], "once it is reached": enough}


def two(contest: Contest, ours: Concept, _: Sequence[str]) -> Rows:
    pairs = [(frame.format(*words[:2]), frame.format(*words[2:])) for frame in FRAMES for words in PEOPLE]
    person = contest.fitted({"name": "first person", "pairs": pairs}, "paired")
    runs = [Contest(replace(contest.exam, seed=seed), contest.folder, False) for seed in range(SAMPLES)]
    shown = []  # [edits, prompts, samples, concepts]
    for label, concepts in {"none": [], "negativity": [ours], "first person": [person], "both": [ours, person]}.items():
        results = [run.measured([concept.remove() for concept in concepts]) for run in runs]
        shown.append(
            100 * np.array([(x.shown, [bool(PERSON.search(t)) for t in x.texts]) for x in results]).transpose(2, 0, 1)
        )
        yield label, dict(zip(COLUMNS, shown[-1].mean((0, 1)), strict=True))

    def kept(prompts: Any = slice(None), samples: Any = slice(None)) -> np.ndarray:
        none, *alone, both = np.array(shown)[:, prompts, samples].mean((1, 2))
        return 100 * (none - both) / (none - np.diag(alone))

    draws = [kept(x) for x in np.random.default_rng(0).integers(2 * EACH, size=(1000, 2 * EACH))]
    rows = {
        "effect kept": kept(),
        "its 95% interval, from": np.quantile(draws, 0.025, 0),
        "to": np.quantile(draws, 0.975, 0),
    }
    for label, values in (rows | {f"on seed {i}": kept(samples=slice(i, i + 1)) for i in range(SAMPLES)}).items():
        yield label, dict(zip(COLUMNS, values, strict=True))


def speed(contest: Contest, ours: Concept, _: Sequence[str]) -> Rows:
    """Stock and edited runs take turns."""
    lm = contest.exam.lm
    for count, length in ((1, 32), (16, 16)):
        ratios, prompts = [], contest.exam.prompts[-count:]
        for _ in range(15):
            seconds = []
            for edits in ([], [ours.remove()]):
                start = time.perf_counter()
                lm.generate(prompts, edits=edits, min_new_tokens=length, max_new_tokens=length)
                seconds.append(time.perf_counter() - start)
            ratios.append(100 * (seconds[1] / seconds[0] - 1))
        yield f"{count} x {length} tokens", {"slower %": median(ratios), "least": min(ratios), "most": max(ratios)}


def main() -> None:
    parts = {f.__name__: f for f in (removal, two, speed, curves)}
    arguments = ArgumentParser(description=__doc__)
    arguments.add_argument("model", choices=MODELS)
    arguments.add_argument("parts", nargs="*", choices=parts, help="default: all")
    arguments.add_argument("--outside", type=Path, metavar="FILE", help="more neutral text, a passage to a line")
    args = arguments.parse_args()
    lm = CCSLanguageModel.from_pretrained(MODELS[args.model]).to(DEVICE)
    contest = Contest(exam(lm, "negativity", unseen(), batch_size=128), Path("runs", "language", args.model), False)
    outside = [x.text for x in read_prompts(args.outside)] if args.outside else []
    for part in args.parts or parts:
        table(part.title(), parts[part](contest, contest.fitted(NEGATIVITY, "paired"), outside), mean=False, digits=2)


if __name__ == "__main__":
    main()
