"""`ccs inspect`."""

from argparse import Namespace

import torch

from ccs_diffusion.cli import loading
from ccs_diffusion.cli.arguments import generation
from ccs_diffusion.concept import Concept
from ccs_diffusion.diagnostics import overlap
from ccs_diffusion.files import write_atomically
lazy from ccs_diffusion.evaluation.plots import figure, rendered

INTERFERENCE = "Interference: row's edit on column"


def _print_concept(concept: Concept) -> None:
    print(concept.summary())
    if concept.moves["remove"].maps:
        print(f"\nexplained  rank  {'spectrum, %':<32}  site")
    for site, g in concept.moves["remove"].maps.items():
        spectrum = " ".join(f"{100 * x:3.0f}" for x in g.subspace.spectrum[:8])
        print(f"{concept.checks.explained_by_site[site]:9.0%}  {g.write.shape[1]:4}  {spectrum:<32}  {site}")
    if left_out := concept.checks.left_out:
        print(f"\nNeutral captions taken to name it: {'; '.join(left_out)}")
    print()


def run(args: Namespace) -> None:
    concepts = [concept for path in args.files for concept in Concept.load_all(path)]
    if args.heat and not (args.model and args.plot):
        raise ValueError("--heat draws a picture. Add --model, and --plot for the file that it goes to.")
    if args.plot:
        loading.require_file_name(args.plot, args.files)
    for concept in concepts:
        _print_concept(concept)

    matrices, heat = {}, []
    if len(concepts) > 1:
        try:
            matrices["Overlap: mean squared cosine"] = overlap(concepts)
        except ValueError as error:
            print(f"No overlap can be given. {error}\n")
    if args.model and loading.is_language(args):
        matrices[INTERFERENCE] = loading.language_model(args).interference(concepts, seed=args.seed)
    elif args.model:
        pipe, settings = loading.pipeline(args), concepts[0].settings["generation"] | generation(args)
        matrices[INTERFERENCE] = pipe.interference(concepts, generation=settings, seed=args.seed)
        for prompt in args.heat:
            noise = torch.Generator().manual_seed(args.seed)
            [image], [values] = pipe.heat_map(prompt, [c.remove() for c in concepts], generator=noise, **settings)
            heat.append((prompt, image, values))
    for title, matrix in matrices.items():
        print(title, " ".join(f"{j:5}" for j in range(1, len(concepts) + 1)), sep="\n")
        for i, (concept, row) in enumerate(zip(concepts, matrix.tolist(), strict=True), 1):
            print(*(f"{x:5.2f}" for x in row), f" {i} {concept.name}")
        print()
    if args.plot:
        write_atomically(args.plot, rendered(figure(concepts, matrices, heat), args.plot.suffix[1:] or "png"))
        print(f"Wrote {args.plot}")
