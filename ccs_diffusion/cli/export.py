"""`ccs export`."""

from argparse import Namespace

from ccs_diffusion.cli import loading
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.diffusion.export import require_exportable


def run(args: Namespace) -> None:
    edit, *more = loading.edits(args, {"remove": [args.file]})
    if more:
        raise ValueError(f"{args.file} holds several concepts. Choose one, as in --only {edit.concept.name!r}.")
    require_exportable(edit)
    loading.require_file_name(args.out, [args.file])
    args.model = args.model or edit.concept.model.name
    if loading.is_language(args):
        raise ValueError("Only an edit of a diffusion model can be exported. Apply this one with `edits=`.")
    print(f"{loading.pipeline(args).export_lora(edit, args.out, generation=generation(args))}\nWrote {args.out}")
