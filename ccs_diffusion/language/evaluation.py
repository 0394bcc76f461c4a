"""Measures edits of a language model: the concept's rate, and what must be preserved."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ccs_diffusion.concept import Edit, listed
from ccs_diffusion.evaluation.measures import Estimate, Z, mean, rate
from ccs_diffusion.language.model import CCSLanguageModel
from ccs_diffusion.language.scoring import Judge, judge_of, repetition, surprise
from ccs_diffusion.language.texts import openings, shipped
from ccs_diffusion.language.tokens import Chat
from ccs_diffusion.question_files import Question
from ccs_diffusion.request import MOST_CAPTIONS, texts

type Figures = dict[str, Estimate | None]

SAMPLING = {"do_sample": True, "top_k": 50, "max_new_tokens": 20}
BATCH_SIZE, COUNT = 32, 128
COLUMNS = {
    "rate": ("Concept", ".1%"), "perplexity": ("Neutral perplexity", ".2f"), "rise": ("Its rise", "+.2%"),
    "fluency": ("Continuations' perplexity", ".1f"), "repetition": ("Repetition", ".2%"), "words": ("Words", ".1f"),
    "accuracy": ("Multiple choice", ".1%"),
}  # fmt: skip


def perplexity(sums: Tensor, counts: Tensor, minus: float = 0.0) -> Estimate | None:
    """exp(Σ sums / Σ counts) - `minus`, with the interval of a ratio over texts."""
    if not counts.sum():
        return None
    value = float(sums.sum() / counts.sum())
    half = Z * float((sums - value * counts).norm() / counts.sum())
    value, low, high = (math.exp(min(value + x, 700)) - minus for x in (0, -half, half))
    return Estimate(value, low, high, len(sums))


def cell(x: Estimate | None, form: str) -> str:
    return f"{x.value:{form}} ({x.low:{form}} to {x.high:{form}})" if x else ""


def table(rows: Mapping[str, Figures]) -> list[list[str]]:
    """The header, and a line for each row. Brackets hold 95% intervals."""
    keys = [key for key in COLUMNS if any(row.get(key) for row in rows.values())]
    lines = [[name, *(cell(row.get(key), COLUMNS[key][1]) for key in keys)] for name, row in rows.items()]
    return [["", *(COLUMNS[key][0] for key in keys)], *lines]


def markdown(lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(lines[0]) - 1)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], rule, *lines[1:]))


@dataclass(frozen=True)
class Measured:
    figures: Figures
    texts: list[str]  # the continuations
    shown: list[bool]  # whether each has the concept


@dataclass
class Exam:
    """Every measurement has the same prompts and the same random numbers."""

    lm: CCSLanguageModel
    judge: Judge
    prompts: Sequence[str | Chat]
    neutral: Sequence[str]
    questions: Sequence[Question] = ()
    generation: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    batch_size: int = BATCH_SIZE
    progress: bool = True

    def __post_init__(self) -> None:
        if not self.prompts or not self.neutral:
            raise ValueError(
                "`prompts` and `neutral` each need a text. Give some, or leave them out for the shipped ones."
            )
        if self.generation.get("num_return_sequences", 1) != 1:
            raise ValueError("An evaluation takes one continuation of each prompt. For more, repeat the prompts.")
        self.unedited, self.counts = surprise(self.lm.decoder, [("", text) for text in self.neutral])

    def continuations(self, edits: Sequence[Edit]) -> list[str]:
        parts = self.lm.batches(self.prompts, edits, self.seed, self.batch_size, SAMPLING | dict(self.generation))
        shown = {"total": -(-len(self.prompts) // self.batch_size), "unit": "batch", "leave": False}
        return list(chain(*tqdm(parts, "Writing", disable=not self.progress, **shown)))

    def _right(self) -> list[bool]:
        """The model's answer is the choice that is likeliest after the question, per character."""
        cases = [(q.text, f" {choice}") for q in self.questions for choice in q.choices]
        costs = surprise(self.lm.decoder, cases)[0] / torch.tensor([len(choice) for _, choice in cases])
        each = costs.split([len(q.choices) for q in self.questions])
        return [int(x.argmin()) == q.answer for x, q in zip(each, self.questions, strict=True)]

    def measure(self, edits: Sequence[Edit], fluency: bool = True) -> Measured:
        """The judge reads a continuation without its prompt. Fluency is under the unedited model."""
        shown = list(map(bool, self.judge(made := self.continuations(edits))))
        with self.lm.editing(edits):
            sums = surprise(self.lm.decoder, [("", text) for text in self.neutral])[0] if edits else self.unedited
            right = self._right() if self.questions else []
        own = list(zip(self.prompts, made, strict=True))
        figures = {
            "rate": rate(shown),
            "perplexity": perplexity(sums, self.counts),
            "rise": perplexity(sums - self.unedited, self.counts, minus=1) if edits else None,
            "fluency": perplexity(*surprise(self.lm.decoder, own)) if fluency else None,
            "repetition": mean(map(repetition, made)),
            "words": mean(len(text.split()) for text in made),
            "accuracy": rate(right),
        }
        return Measured(figures, made, shown)


def exam(
    lm: CCSLanguageModel,
    concept: str,
    prompts: Iterable[str | Chat] | None = None,
    *,
    classifier: str | Judge | None = None,
    label: str | None = None,
    neutral: Iterable[str] | None = None,
    count: int = COUNT,
    **options: Any,
) -> Exam:
    if isinstance(prompts, str):
        raise TypeError("`prompts` must be a list. Put a single prompt in brackets.")
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"`count` must be a whole number from 1 up, not {count!r}.")
    asked = list(chain(*zip(*openings().values(), strict=True)))[:count] if prompts is None else list(prompts)
    passages = shipped("neutral") if neutral is None else texts("neutral", neutral, MOST_CAPTIONS)
    return Exam(lm, judge_of(concept, classifier, label, lm.model.device), asked, passages, **options)


@dataclass(frozen=True, repr=False)
class TextEvaluation:
    prompts: list[str | Chat]
    unedited: Measured
    edited: Measured

    def _lines(self) -> list[list[str]]:
        """A line for each figure."""
        return [
            list(x)
            for x in zip(*table({"unedited": self.unedited.figures, "edited": self.edited.figures}), strict=True)
        ]

    def __repr__(self) -> str:
        return markdown(self._lines())

    def _repr_html_(self) -> str:
        return f"<table>{''.join('<tr><td>' + '<td>'.join(map(escape, line)) for line in self._lines())}</table>"


def evaluate_text(
    lm: CCSLanguageModel, edits: Edit | Iterable[Edit], prompts: Iterable[str | Chat] | None = None, **options: Any
) -> TextEvaluation:
    """Continue the prompts with and without the edits, on the same random numbers.

    Args:
        prompts: By default `count` shipped openings of opinions, half of them strongly negative.
        classifier: A text classifier's hub id or folder, or a function from texts to booleans. "negativity" has one.
        label: The classifier's label that means the concept.
        neutral: Texts whose perplexity must not rise, in place of the shipped ones.
        questions: From `read_questions`.
        generation: Arguments of the stock `generate`. By default 20 tokens are sampled, each among the likeliest 50.
        count, seed, batch_size, progress: As their names say.
    """
    if not (edits := listed(edits)):
        raise ValueError("`edits` is empty. Give one, such as `concept.remove()`.")
    with lm.editing(edits):  # refuses another model's concept before the work begins
        pass
    set_up = exam(lm, edits[0].concept.name, prompts, **options)
    return TextEvaluation(list(set_up.prompts), set_up.measure([]), set_up.measure(edits))
