"""From arguments to a pipeline, a scorer and edits."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
lazy import diffusers
lazy import transformers
lazy from accelerate.utils.environment import get_cpu_distributed_information

from ccs_diffusion.concept import Concept, Edit
lazy from ccs_diffusion.batches.run import require_known
lazy from ccs_diffusion.diffusion.pipeline import CCSPipeline
lazy from ccs_diffusion.evaluation.clip import ClipScorer
lazy from ccs_diffusion.language.model import CCSLanguageModel

FOR_PICTURES = (
    "steps", "guidance", "clip", "keep", "alias", "replace_with", "seed_column", "wording", "neighbour", "sweep",
    "sweep_strength", "sweep_window", "heat",
)  # fmt: skip
FOR_TEXTS = ("chat", "classifier", "label", "neutral", "questions", "strengths")


def device(args: Namespace) -> torch.device:
    """Under a launcher, each process takes its own accelerator."""
    try:
        chosen = torch.device(args.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if chosen.type != "cpu" and chosen.index is None and (count := torch.accelerator.device_count()) > 1:
            chosen = torch.device(chosen.type, get_cpu_distributed_information().local_rank % count)
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The device {args.device!r} cannot be used ({error}). Leave out --device.") from error
    return chosen


def is_language(args: Namespace) -> bool:
    """Whether --model is one of transformers'. Options for the other kind of model are refused."""
    config = dict[str, object]()
    with suppress(OSError):  # the loader of pipelines says what is wrong
        config = {} if args.model == "demo" else transformers.PreTrainedConfig.get_config_dict(args.model)[0]
    language = "model_type" in config
    for name in FOR_PICTURES if language else FOR_TEXTS:
        if getattr(args, name, None):
            kind = "a language" if language else "not a language"
            raise ValueError(f"--{name.replace('_', '-')} does not apply: {args.model} is {kind} model. Leave it out.")
    return language


def language_model(args: Namespace) -> CCSLanguageModel:
    transformers.utils.logging.disable_progress_bar()
    dtype = args.dtype or ("float32" if device(args).type == "cpu" else "bfloat16")
    return CCSLanguageModel.from_pretrained(args.model, dtype=getattr(torch, dtype)).to(device(args))


def pipeline(args: Namespace) -> CCSPipeline:
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    target = device(args)
    dtype = args.dtype or "float32"
    if not args.dtype and target.type != "cpu":  # the transformers' activations overflow float16
        unet = args.model == "demo" or "unet" in diffusers.DiffusionPipeline.load_config(args.model)
        dtype = "float16" if unet else "bfloat16"
    pipe = CCSPipeline.from_pretrained(args.model, dtype=getattr(torch, dtype)).to(target)
    pipe.set_progress_bar_config(leave=False, disable=None)
    require_known(pipe, dict(args.set))
    return pipe


def scorer(args: Namespace, model: str | None) -> ClipScorer:
    return ClipScorer.from_pretrained(args.clip, device(args)) if args.clip else ClipScorer.suiting(model, device(args))


def edits(args: Namespace, files: Mapping[str, Sequence[Path]]) -> list[Edit]:
    """`files` are by action."""
    found = [(action, c) for action, paths in files.items() for path in paths for c in Concept.load_all(path)]
    if absent := set(args.only) - {concept.name for _, concept in found}:
        names = ", ".join(repr(concept.name) for _, concept in found)
        raise ValueError(f"--only {absent.pop()!r} is not among the concepts, which are: {names}.")
    shared = {"window": args.window, "timesteps": args.timesteps, "blocks": args.block or None}
    return [
        getattr(concept, action)(args.strength, **shared | ({} if action == "add" else {"gate": args.gate}))
        for action, concept in found
        if not args.only or concept.name in args.only
    ]


def require_file_name(path: Path, inputs: Sequence[Path] = ()) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file name inside it.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise FileExistsError(f"{path} is also an input, and would be overwritten. Write to another file.")
