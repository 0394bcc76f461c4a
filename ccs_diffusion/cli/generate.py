"""`ccs generate`."""

import errno
import json
import sys
from argparse import Namespace
from collections import Counter

from ccs_diffusion.batches.plan import plan
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.prompt_files import read_prompts
lazy import ccs_diffusion.cli.language as language
lazy import ccs_diffusion.cli.loading as loading
lazy from ccs_diffusion.batches.folder import records
lazy from ccs_diffusion.batches.run import run_batch


def run(args: Namespace) -> None:
    prompts = args.texts + (read_prompts(args.prompts, args.column, args.seed_column) if args.prompts else [])
    if not prompts:
        raise ValueError("There are no prompts. Give them as arguments, or in a file with --prompts FILE.")
    files = {"remove": args.remove, "add": args.add, "replace": args.replace}
    if absent := [path for paths in files.values() for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"There is no concept file at {absent[0]}. Check the path, or make one with `ccs fit`.")
    if args.dry_run:
        sys.stdout.writelines(json.dumps(picture) + "\n" for picture in plan(prompts, generation(args), args.seed))
        return
    if loading.is_language(args):
        return language.generate(args, [getattr(x, "text", x) for x in prompts], loading.edits(args, files))

    options = {"edits": loading.edits(args, files), "generation": generation(args), "seed": args.seed}
    try:
        batch = run_batch(loading.pipeline(args), prompts, args.out, batch_size=args.batch_size, **options)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"{error.strerror}. Make room, and the same command finishes the job.") from error
        raise
    print(f"{batch.done:,} of {batch.total:,} pictures are in {batch.images}; this process drew {batch.drawn:,}.")
    if batch.done == batch.total:
        notes = Counter[str]()
        for record in records(args.out):
            notes.update({f"edited by {e['action']} {e['concept']!r}": int(e["opened"]) for e in record["edits"]})
            notes.update(["blocked by the safety checker"] * record["blocked"])
        for note, count in notes.items():
            print(f"{count:,} {note}")
