"""What the command line accepts."""

import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from ccs_diffusion.methods import METHODS
from ccs_diffusion.templates import KINDS, LISTS

NAMES: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME"}
FILES: dict[str, Any] = {"action": "append", "default": [], "metavar": "FILE", "type": Path}
SPAN: dict[str, Any] = {"type": float, "nargs": 2, "metavar": ("HIGH", "LOW")}
SETTINGS: dict[str, Any] = {"action": "append", "default": [], "metavar": "KEY=JSON"}


def setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ArgumentTypeError(f"{text!r} is not KEY=JSON, such as num_inference_steps=30")
    try:
        return key.strip(), json.loads(value)
    except ValueError, RecursionError:
        raise ArgumentTypeError(f"""{value!r:.80} is not JSON: write 30, true or '"some text"'""") from None


def strength(text: str) -> float | list[float]:
    return [float(x) for x in text.split(",")] if "," in text else float(text)


def rank(text: str) -> int | str:
    return text if text == "auto" else int(text)


def loss(text: str) -> tuple[str, float]:
    name, _, weight = text.partition("=")
    return name, float(weight or 1)


def generation(args: Namespace) -> dict[str, Any]:
    """The arguments of the stock call."""
    short = {"num_inference_steps": args.steps, "guidance_scale": args.guidance}
    given = {key: value for key, value in short.items() if value is not None} | dict(args.set)
    if not isinstance(steps := given.get("num_inference_steps", 1), int) or steps < 1:
        raise ValueError(f"The number of steps must be a whole number from 1 up, not {steps!r}.")
    return given


def _model(command: ArgumentParser, default: str | None = None, required: bool = True) -> None:
    add = command.add_argument_group("model").add_argument
    add("--model", default=default, required=required and not default, help='a hub id, a folder or "demo"')
    add("--device", help="default: the accelerator if there is one, else cpu")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: half on an accelerator, else float32")
    add("--seed", type=int, default=0)
    add("--steps", type=int, help="short for --set num_inference_steps=STEPS")
    add("--guidance", type=float, help="short for --set guidance_scale=GUIDANCE")
    add("--set", type=setting, help="any argument of the stock call", **SETTINGS)


def _edit(command: ArgumentParser) -> None:
    add = command.add_argument_group("edits").add_argument
    add("--only", help="of a file with several concepts, use this one", **NAMES)
    add("--strength", type=strength, default=1.0, help="a number, or one per concept coordinate, such as 1,0.5,0")
    add("--window", help="the noise levels to edit; 1 is pure noise", **SPAN)
    add("--timesteps", help="the same in the model's units", **SPAN)
    add("--block", help="edit only the sites that start like this", **NAMES)
    add("--gate", action=BooleanOptionalAction, help="--no-gate edits every picture (default: on, but for a baseline)")


def _prompts(command: ArgumentParser, text: str) -> None:
    add = command.add_argument_group("prompt file").add_argument
    add("--prompts", type=Path, metavar="FILE", help=f"{text}: text, CSV, TSV, JSON, JSON Lines or COCO captions")
    add("--column", metavar="NAME", help="the column with the prompts")
    add("--seed-column", metavar="NAME", help="the column with the seeds")


def _clip(command: ArgumentParser) -> None:
    command.add_argument("--clip", help='an open_clip hub id, a folder or "demo" (default: one that suits the model)')


def _language(command: ArgumentParser, measured: bool = True) -> Any:
    add = command.add_argument_group("language models").add_argument
    add("--chat", action="store_true", help="give each prompt as a user's message")
    if measured:
        add("--classifier", metavar="MODEL", help="a text classifier's hub id or folder; negativity has a default")
        add("--label", help="the classifier's label that means the concept")
        add("--neutral", type=Path, metavar="FILE", help="texts whose perplexity must not rise")
        add("--questions", type=Path, metavar="FILE", help="multiple-choice questions")
    return add


def _demo(command: ArgumentParser) -> None:
    """Remove one style and one object, print the scores and write a before/after sheet."""
    command.add_argument("--style", default="Van Gogh")
    command.add_argument("--object", default="dog")
    command.add_argument("--out", type=Path, default=Path("ccs-demo.png"), help="the sheet (default: %(default)s)")
    _clip(command)
    _model(command, "demo")


def _fit(command: ArgumentParser) -> None:
    """Fit one concept or several, and save them in one file."""
    add = command.add_argument
    add("names", nargs="*", metavar="NAME", help='a concept, such as "dog" or "Van Gogh"')
    add("--out", type=Path, required=True, help="the concept file to write")
    add("--kind", choices=KINDS, default="object")
    add("--concepts", type=Path, metavar="FILE", help="a list of concepts, with a `kind` column if they differ")
    add("--column", metavar="NAME", help="the column to read in --concepts, --background, --source and --target")
    add("--keep", help="a neighbour that must survive", **NAMES)
    add("--background", type=Path, metavar="FILE", help="generic captions, in place of the shipped ones")
    add = command.add_argument_group("one concept").add_argument
    add("--alias", help="another name for the concept", **NAMES)
    add("--replace-with", metavar="NAME", help="what `ccs generate --replace` puts in its place")
    add("--pair", action="append", default=[], nargs=2, metavar=("WITH", "WITHOUT"), help="replaces the shipped pairs")
    add("--pairs", type=Path, metavar="FILE", help="the same, from the columns `with` and `without`")
    add("--columns", nargs=2, metavar=("WITH", "WITHOUT"), help="other columns of --pairs")
    add("--source", type=Path, metavar="FILE", help="for --method ot: prompts with the concept")
    add("--target", type=Path, metavar="FILE", help="and prompts without it")
    add = command.add_argument_group("method").add_argument
    add("--method", choices=METHODS, default="paired", metavar="NAME", help=f"{', '.join(METHODS)} (default: paired)")
    add("--no-gate", dest="gate", action="store_false", help="fit no gate")
    add("--rank", type=rank, default=8, help="a number, or auto")
    add(
        "--loss",
        type=loss,
        action="append",
        metavar="NAME[=WEIGHT]",
        help="counterfactual, drift, transport, esd or clip",
    )
    add("--train", type=setting, help="a setting of the training loop, such as steps=200", **SETTINGS)
    add("--orthogonalise", choices=("joint", "gram-schmidt"), help="how several concepts are kept apart")
    add("--orthogonality", type=float, help="from 0 (not at all) to 1 (strictly)")
    _model(command)


def _generate(command: ArgumentParser) -> None:
    """Draw or continue each prompt, with or without edits. The same command again finishes the job."""
    add = command.add_argument
    add("texts", nargs="*", metavar="PROMPT")
    add("--out", type=Path, required=True, metavar="DIR", help="pictures go to DIR/images, texts to DIR/texts.jsonl")
    for action in ("remove", "add", "replace"):
        add(f"--{action}", help=f"a file of concepts to {action}", **FILES)
    add("--batch-size", type=int, default=8)
    add("--dry-run", action="store_true", help="print a JSON line per picture, and load and write nothing")
    _language(command, measured=False)
    _prompts(command, "the prompts")
    _edit(command)
    _model(command)


def _evaluate(command: ArgumentParser) -> None:
    """Measure removals on same-seed pictures or texts, and write a report."""
    add = command.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="a file of concepts to remove")
    add("--remove", help="the same", **FILES)
    add("--replace", help="a file of concepts to replace", **FILES)
    add("--out", type=Path, required=True, metavar="DIR", help="for the report and its pictures")
    add("--count", type=int, default=32, help="shipped prompts per group (default: %(default)s)")
    add("--wording", help="another word for the concept; with several, CONCEPT=WORD", **NAMES)
    add("--neighbour", help="a thing or style that must survive", **NAMES)
    add("--sweep", action="store_true", help="also try several strengths and windows, and recommend one")
    add("--sweep-strength", type=float, action="append", metavar="X", help="a strength for the sweep")
    add("--sweep-window", action="append", help="a window for the sweep", **SPAN)
    add("--batch-size", type=int, default=8)
    _clip(command)
    _language(command)
    _prompts(command, "your own prompts")
    _edit(command)
    _model(command)


def _bench(command: ArgumentParser) -> None:
    """Compare methods on a list of concepts. The same command again goes on where it stopped."""
    add = command.add_argument
    add("names", nargs="*", metavar="NAME", help="a concept")
    add("--concepts", metavar="LIST", help=f"a file, or one of {', '.join(LISTS)}")
    add("--column", metavar="NAME", help="the column to read in --concepts")
    add("--kind", choices=KINDS, default="object")
    add("--methods", nargs="+", choices=[*METHODS, "negative"], metavar="METHOD", help="default: all")
    add("--out", type=Path, required=True, metavar="DIR", help="for the table, the plots and all the work")
    add("--count", type=int, default=32, help="prompts per group and concept (default: %(default)s)")
    add("--train", type=setting, help="a setting of the training loop, such as steps=200", **SETTINGS)
    add("--batch-size", type=int, default=8)
    add = _language(command)
    add("--pairs", type=Path, metavar="FILE", help="texts with and without the concept, in place of the shipped ones")
    add("--prompts", type=Path, metavar="FILE", help="in place of the shipped ones")
    add("--strengths", type=float, nargs="+", metavar="X", help="the points of each method's curve")
    _clip(command)
    _model(command)


def _score(command: ArgumentParser) -> None:
    """Score pictures with CLIP, whichever tool made them."""
    add = command.add_argument
    add("images", type=Path, nargs="+", metavar="PATH", help="pictures, or folders of them")
    add("--concept", required=True, metavar="NAME")
    add("--kind", choices=KINDS, default="object")
    add("--prompt", help="the prompt of every picture (default: the one recorded beside or inside each)")
    add("--original", type=Path, action="append", metavar="PATH", help="unedited pictures, or folders of them")
    add("--json", action="store_true", help="print one JSON line per picture")
    add("--device", help="default: the accelerator if there is one, else cpu")
    _clip(command)
    _prompts(command, "the prompts, by case number or in order")


def _inspect(command: ArgumentParser) -> None:
    """Show how separable concepts are. With --model, also measure their interference."""
    command.add_argument("files", type=Path, nargs="+", metavar="FILE")
    command.add_argument("--plot", type=Path, metavar="PNG", help="draw it all to this file")
    command.add_argument("--heat", action="append", default=[], metavar="PROMPT", help="draw where the removals act")
    _model(command, required=False)


def _export(command: ArgumentParser) -> None:
    """Write a removal as a LoRA that stock diffusers loads."""
    command.add_argument("file", type=Path)
    command.add_argument("--out", type=Path, required=True, help="the LoRA's safetensors file")
    _edit(command)
    _model(command, required=False)


def parser() -> ArgumentParser:
    ccs = ArgumentParser(prog="ccs", description="Remove, add and replace styles and objects in diffusion models.")
    ccs.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = ccs.add_subparsers(dest="command", required=True)
    for define in (_demo, _fit, _generate, _evaluate, _bench, _score, _inspect, _export):
        define(commands.add_parser(define.__name__[1:], help=define.__doc__, description=define.__doc__))
    return ccs
