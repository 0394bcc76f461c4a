"""Methods side by side on a language model: each one's curve of the concept's rate against perplexity."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ccs_diffusion.concept import Concept, Edit
from ccs_diffusion.evaluation import plots
from ccs_diffusion.evaluation.measures import Estimate
from ccs_diffusion.files import write_atomically
from ccs_diffusion.language.evaluation import Exam, Figures, Measured, markdown, table
from ccs_diffusion.methods import METHODS
from ccs_diffusion.storage import checksum

STRENGTHS = {True: (0.5, 1.0, 1.5), False: (1.0, 2.0, 4.0)}  # by whether the method is ours


class Contest:
    """Each fit and measurement is kept in a file named by all that it depends on, so a run goes on where it stopped."""

    def __init__(self, exam: Exam, folder: Path, fluency: bool = True) -> None:
        self.exam, self.folder, self.fluency, self.model = exam, folder, fluency, exam.lm.fingerprint()

    def fitted(self, words: Mapping[str, Any], method: str, training: Mapping[str, Any] | None = None) -> Concept:
        own, exam = METHODS[method], self.exam
        options = {"method": method, "gate": own.ours, "seed": exam.seed, "training": training if own.loss else None}
        if not (path := self.folder / "work" / f"{checksum([self.model, words, options])}.safetensors").exists():
            [concept] = exam.lm.fit_concepts([words], progress=exam.progress, **options)  # type: ignore[arg-type]
            concept.save(path)
        return Concept.load(path)

    def measured(self, edits: Sequence[Edit]) -> Measured:
        exam = self.exam
        asked = [exam.prompts, exam.neutral, exam.questions, exam.generation, exam.seed, exam.batch_size, self.fluency]
        key = checksum([self.model, [e.stamped() for e in edits], getattr(exam.judge, "name", ""), asked])
        if not (path := self.folder / "work" / f"{key}.json").exists():
            write_atomically(path, json.dumps(vars(exam.measure(edits, self.fluency))).encode())
        kept = json.loads(path.read_bytes())
        return Measured(**kept | {"figures": {name: x and Estimate(*x) for name, x in kept["figures"].items()}})

    def report(self, curves: Mapping[str, Iterable[Edit]]) -> str:
        """Write bench.md, bench.json and bench.png, and return the table."""
        unedited = self.measured([]).figures
        lines = {name: {e.strength: self.measured([e]).figures for e in edits} for name, edits in curves.items()}
        rows = {"unedited": unedited} | {f"{name}, {s:g}": x for name, own in lines.items() for s, x in own.items()}

        def value(figures: Figures, key: str) -> float:
            return x.value if (x := figures[key]) else float("nan")

        points: Any = {k: [(s, value(x, "rate"), value(x, "rise")) for s, x in own.items()] for k, own in lines.items()}
        document = {name: {key: x and x._asdict() for key, x in row.items()} for name, row in rows.items()}
        write_atomically(self.folder / "bench.json", json.dumps(document, indent=1).encode())
        write_atomically(self.folder / "bench.png", plots.rendered(plots.curves(points, value(unedited, "rate"))))
        write_atomically(self.folder / "bench.md", (text := markdown(table(rows))).encode())
        return text
