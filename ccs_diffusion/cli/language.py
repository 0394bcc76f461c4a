"""`ccs generate`, `evaluate` and `bench` on a language model."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ccs_diffusion.cli import loading
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.concept import Edit
from ccs_diffusion.files import write_atomically
from ccs_diffusion.language.batch import write_texts
from ccs_diffusion.language.evaluation import evaluate_text, exam
from ccs_diffusion.language.fit import TEXT_METHODS
from ccs_diffusion.language.texts import text_requests
from ccs_diffusion.language.tokens import Chat
from ccs_diffusion.methods import METHODS
from ccs_diffusion.prompt_files import read_pairs, read_prompts
from ccs_diffusion.question_files import read_questions
lazy from ccs_diffusion.language.contest import STRENGTHS, Contest


def _as_given(args: Namespace, texts: Sequence[str]) -> list[str | Chat]:
    return [[{"role": "user", "content": text}] if args.chat else text for text in texts]


def _exam_options(args: Namespace) -> dict[str, Any]:
    """The files are read before the model is loaded."""
    if args.chat and not args.prompts:
        raise ValueError("The shipped prompts are beginnings of texts, not messages. With --chat, give --prompts FILE.")
    prompts = args.prompts and _as_given(args, [x.text for x in read_prompts(args.prompts, args.column)])
    options = {key: getattr(args, key) for key in ("classifier", "label", "count", "seed", "batch_size")}
    options |= {"prompts": prompts, "generation": generation(args)}
    options |= {"neutral": args.neutral and [x.text for x in read_prompts(args.neutral)]}
    return options | {"questions": read_questions(args.questions) if args.questions else ()}


def generate(args: Namespace, prompts: Sequence[str], edits: Sequence[Edit]) -> None:
    lm, given = loading.language_model(args), _as_given(args, prompts)
    path = write_texts(lm, given, args.out, edits, generation(args), args.seed, args.batch_size)
    print(f"The continuations of {len(prompts):,} prompts are in {path}.")


def evaluate(args: Namespace, edits: Sequence[Edit]) -> None:
    options = _exam_options(args)
    result = evaluate_text(loading.language_model(args), edits, **options)
    sides = {
        name: vars(side) | {"figures": {key: x and x._asdict() for key, x in side.figures.items()}}
        for name, side in (("unedited", result.unedited), ("edited", result.edited))
    }
    about = {"model": args.model, "edits": [e.stamped() for e in edits], "prompts": result.prompts}
    write_atomically(args.out / "report.json", json.dumps(about | sides, indent=1).encode())
    write_atomically(args.out / "report.md", repr(result).encode())
    print(f"{result}\nWrote report.md and report.json in {args.out}. Brackets hold 95% intervals.")


def bench(args: Namespace) -> None:
    if len(args.names) != 1 or args.concepts:
        raise ValueError("On a language model, name one concept, as in `ccs bench negativity`.")
    if other := set(methods := args.methods or TEXT_METHODS) - set(TEXT_METHODS):
        raise ValueError(f"{min(other)!r} is for diffusion models. Choose among {', '.join(TEXT_METHODS)}.")
    words = {"name": args.names[0], "pairs": args.pairs and read_pairs(args.pairs)}
    text_requests([words])
    options = _exam_options(args)
    contest = Contest(exam(loading.language_model(args), args.names[0], **options), args.out)
    fits = {method: contest.fitted(words, method, dict(args.train)) for method in methods}
    curves = {m: list(map(c.remove, args.strengths or STRENGTHS[METHODS[m].ours])) for m, c in fits.items()}
    print(contest.report(curves))
    print(f"Wrote bench.md, bench.json and bench.png in {args.out}. Brackets hold 95% intervals.")
