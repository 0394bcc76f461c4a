"""`ccs bench`."""

import inspect
from argparse import Namespace
from importlib.resources import files

from ccs_diffusion.cli import loading
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.methods import METHODS
from ccs_diffusion.prompt_files import read_concepts
from ccs_diffusion.request import requests
from ccs_diffusion.templates import LISTS
lazy import ccs_diffusion.cli.language as language
lazy from ccs_diffusion.evaluation.contest import NEGATIVE, contest
lazy from ccs_diffusion.evaluation.trials import Studio


def run(args: Namespace) -> None:
    if loading.is_language(args):
        return language.bench(args)
    if args.pairs or args.prompts:
        raise ValueError("--pairs and --prompts are for language models. For pictures, name the concepts.")
    path = files("ccs_diffusion") / f"prompts/concepts/{args.concepts}.csv" if args.concepts in LISTS else args.concepts
    listed = [{"name": name} for name in args.names] + (read_concepts(str(path), args.column) if path else [])
    concepts = [{"kind": args.kind} | {key: x for key, x in words.items() if key != "replace_with"} for words in listed]
    if not concepts or args.count < 1:
        raise ValueError(f"Name a concept, or a list as in --concepts {LISTS[0]}, and give a --count from 1 up.")
    for words in concepts:  # before the model is loaded
        requests([words], args.kind, [])
    pipe = loading.pipeline(args)
    negative = "negative_prompt" in inspect.signature(pipe.__call__).parameters
    methods = list(dict.fromkeys(args.methods or [*METHODS, *[NEGATIVE] * negative]))
    if NEGATIVE in methods and not negative:
        raise ValueError(f"{type(pipe).__name__} takes no negative prompt. Leave {NEGATIVE!r} out of --methods.")
    studio = Studio(pipe, loading.scorer(args, args.model), args.out, generation(args), args.batch_size, True)
    print(contest(studio, concepts, methods, args.count, args.seed, dict(args.train)))
    print(f"Wrote bench.md, bench.json and bench.png in {args.out}. Brackets hold 95% intervals.")
