"""`ccs evaluate`."""

from argparse import Namespace

from ccs_diffusion.cli import loading
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.prompt_files import read_prompts
lazy import ccs_diffusion.cli.language as language
lazy from ccs_diffusion.evaluation.evaluate import evaluate


def run(args: Namespace) -> None:
    if not (edits := loading.edits(args, {"remove": args.files + args.remove, "replace": args.replace})):
        raise ValueError("There is nothing to evaluate. Give a concept file, as in `ccs evaluate dog.safetensors`.")
    if loading.is_language(args):
        return language.evaluate(args, edits)
    prompts = read_prompts(args.prompts, args.column, args.seed_column) if args.prompts else []
    wordings: dict[str, list[str]] = {}
    for name, _, word in (text.rpartition("=") for text in args.wording):
        if not name and len(edits) > 1:
            raise ValueError(f"With several concepts, say whose wording it is: --wording CONCEPT={word}.")
        wordings.setdefault(name or edits[0].concept.name, []).append(word)
    options = {key: getattr(args, key) for key in ("count", "sweep", "out", "seed", "batch_size")}
    options |= {"strengths": args.sweep_strength, "windows": args.sweep_window, "generation": generation(args)}
    pipe, scorer = loading.pipeline(args), loading.scorer(args, args.model)
    evaluation = evaluate(pipe, edits, prompts, wordings=wordings, neighbours=args.neighbour, scorer=scorer, **options)
    print(f"{evaluation}\n\nWrote {args.out / 'report.html'}, with report.json and report.csv beside it")
