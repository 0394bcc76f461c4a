"""`ccs fit`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ccs_diffusion.cli import loading
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.concept import Concept
from ccs_diffusion.language.texts import text_requests
from ccs_diffusion.prompt_files import read_concepts, read_pairs, read_prompts
from ccs_diffusion.request import requests


def run(args: Namespace) -> None:
    def captions(path: Path | None) -> list[str] | None:
        return [prompt.text for prompt in read_prompts(path, args.column)] if path else None

    concepts: list[dict[str, Any]] = [{"name": name} for name in args.names]
    concepts += read_concepts(args.concepts, args.column) if args.concepts else []
    if not concepts:
        raise ValueError("No concept is named. Give one, as in `ccs fit dog`, or a list with --concepts FILE.")
    own = {
        "aliases": args.alias,
        "replace_with": args.replace_with,
        "pairs": args.pair + (read_pairs(args.pairs, args.columns) if args.pairs else []),
        "source": captions(args.source),
        "target": captions(args.target),
    }
    if (own := {key: x for key, x in own.items() if x}) and len(concepts) > 1:
        raise ValueError(f"`{min(own)}` is for one concept. Fit it alone, or use a column of --concepts.")
    concepts[0] |= own
    language = loading.is_language(args)
    _ = text_requests(concepts) if language else requests(concepts, args.kind, args.keep)  # before the model is loaded
    inputs = [args.concepts, args.pairs, args.background, args.source, args.target]
    loading.require_file_name(args.out, list(filter(None, inputs)))

    options = {key: getattr(args, key) for key in ("orthogonalise", "orthogonality", "method", "rank", "gate", "seed")}
    options |= {"background": captions(args.background), "loss": args.loss and dict(args.loss)}
    options |= {} if language else {"kind": args.kind, "keep": args.keep, "generation": generation(args)}
    model = loading.language_model(args) if language else loading.pipeline(args)
    fitted = model.fit_concepts(
        concepts, training=dict(args.train), **{k: x for k, x in options.items() if x is not None}
    )
    Concept.save_all(fitted, args.out)
    print(*(concept.summary() for concept in fitted), f"Wrote {args.out}", sep="\n\n")
