"""What each kind of site adds in joint attention: `python -m benchmarks.streams`."""

from statistics import fmean

from benchmarks.bench import Bench, Rows, distance, options, table
from benchmarks.world.trials import showing
from ccs_diffusion.diffusion.calls import INPUT, POOLED, TEXT

NAMES = ("Van Gogh", "mosaic", "pencil sketch", "pop art")
CHOICES = (
    "input image text pooled",
    "image text pooled",
    "input text pooled",
    "input image pooled",
    "input image text",
    "input pooled",
)


def stream(site: str) -> str:
    return {POOLED: "pooled", INPUT: "input"}.get(site, "text" if site.endswith(TEXT) else "image")


def ablation(bench: Bench) -> Rows:
    concepts = [bench.fit(name) for name in NAMES]
    for choice in CHOICES:
        rows = []
        for concept in concepts:
            name, trials = concept.name, showing(concept.name, bench.count, bench.seed)
            rests, blocks = [t.without(name) for t in trials], [s for s in concept.sites if stream(s) in choice]
            edits, reworded = [concept.remove(blocks=blocks)], showing(name, bench.count, bench.seed, reworded=True)
            after, wanted = bench.call(trials, edits).images, bench.unedited(rests)
            rows.append(
                {
                    "remains %": bench.shown(after, name),
                    "rest right %": bench.right(after, rests, but=name),
                    "without it, right %": bench.right(wanted, rests),
                    "distance": distance(after, wanted),
                    "reworded: remains %": bench.shown(bench.call(reworded, edits).images, name),
                }
            )
        yield choice.replace(" ", " + "), {key: fmean(row[key] for row in rows) for key in rows[0]}


if __name__ == "__main__":
    table("Sites edited", ablation(options(__doc__, (), "joint", count=24)[0]), mean=False)
