"""Multiple-choice questions from the files that users have."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ccs_diffusion.request import MOST_CHARACTERS
from ccs_diffusion.tables import Table, read_table

QUESTIONS = ("question", "prompt", "query", "ctx")
CHOICES = ("choices", "options", "endings")
ANSWERS = ("answer", "answerkey", "answer_key", "label", "correct", "gold")
ONE_CHOICE = re.compile(r"[a-j]|(?:choice|option|answer|ending)_?([a-j]|\d{1,2})")  # a column's name
MOST_CHOICES = 100


@dataclass(frozen=True)
class Question:
    text: str
    choices: list[str]
    answer: int  # its place among the choices, from 0


def _position(answer: str, first: int) -> int:
    whole = answer.removesuffix(".0")  # as pandas writes a column with gaps
    return int(whole) - first if whole.isdecimal() and len(whole) < 4 else -1


def _letter(answer: str) -> int:
    return ord(found[1].lower()) - ord("a") if (found := re.fullmatch(r"\(?([A-Za-z])[.)]?", answer)) else -1


def _named(answer: str, choices: Sequence[str]) -> int:
    """In any letter case, unless only the case tells two choices apart."""
    same = [i for i, x in enumerate(choices) if x == answer]
    return next(iter(same or (i for i, x in enumerate(choices) if x.casefold() == answer.casefold())), -1)


READINGS: dict[str, Callable[[str, Sequence[str]], int]] = {
    "a choice's text": _named,
    "a letter": lambda answer, _: _letter(answer),
    "a position from 0": lambda answer, _: _position(answer, 0),
    "a position from 1": lambda answer, _: _position(answer, 1),
}


def _text(value: Any) -> str:
    return str(value).replace("\N{NO-BREAK SPACE}", " ").strip() if isinstance(value, str | int | float) else ""


def _listed(cell: Any) -> list[Any]:
    """A list, ARC's {"text": [...]}, or in a table's cell either a JSON list or texts between bars."""
    if isinstance(cell, dict):
        return _listed(cell["text"]) if "text" in cell else list(cell.values())
    if isinstance(cell, str):
        return json.loads(cell) if cell.startswith("[") else cell.split("|")
    return cell if isinstance(cell, list) else []


def _choices(table: Table, row: int, columns: Sequence[str]) -> list[str]:
    cells = [table.rows[row].get(name) for name in columns]
    try:
        choices = list(map(_text, _listed(cells[0]) if columns[0] in CHOICES else cells))
    except ValueError, RecursionError:
        raise table.error(row, 'its choices are not a JSON list. Write them as ["a", "b"], or as a|b.') from None
    while choices and not choices[-1]:
        choices.pop()
    if not 2 <= len(choices) <= MOST_CHOICES or not all(0 < len(x) <= MOST_CHARACTERS for x in choices):
        raise table.error(row, f"it needs from 2 to {MOST_CHOICES} choices, each a short text. Mend or delete the row.")
    return choices


def _answers(table: Table, column: str, choices: Sequence[Sequence[str]]) -> list[int]:
    """By the one reading that suits every row."""
    given = [_text(row.get(column)) for row in table.rows]
    read = {name: list(map(reading, given, choices, strict=True)) for name, reading in READINGS.items()}
    wrong = {name: [i for i, x in enumerate(found) if not 0 <= x < len(choices[i])] for name, found in read.items()}
    if not (fitting := {name: found for name, found in read.items() if not wrong[name]}):
        nearest = min(wrong, key=lambda name: len(wrong[name]))
        row = wrong[nearest][0]
        raise table.error(row, f"`{column}` is {given[row]!r:.80}, which is not {nearest} of this row. Mend it.")
    if len(set(map(tuple, fitting.values()))) > 1:
        raise ValueError(f"{table.path}: `{column}` could be {' or '.join(fitting)}. Write the answers as letters.")
    return next(iter(fitting.values()))


def read_questions(path: str | PathLike[str]) -> list[Question]:
    """Rows with a `question`, its `choices` (or columns A, B, ...) and an `answer`: a letter, a position or a text."""
    table = read_table(path, QUESTIONS, ("question", "choices", "answer"))
    question, answer, together = (
        [x for x in names if x in table.columns][:1] for names in (QUESTIONS, ANSWERS, CHOICES)
    )
    apart = sorted(filter(ONE_CHOICE.fullmatch, table.columns), key=lambda name: (len(name), name))
    if not (question and answer and (together or apart)):
        raise ValueError(
            f"{table.path} needs the columns question, answer, and either choices or A, B, C and so on. It has "
            f"{', '.join(table.columns):.300}."
        )
    texts = [_text(row.get(question[0])) for row in table.rows]
    for i, text in enumerate(texts):
        if not 0 < len(text) <= MOST_CHARACTERS:
            raise table.error(i, f"its question must have 1 to {MOST_CHARACTERS:,} characters. Mend or delete the row.")
    choices = [_choices(table, i, together or apart) for i in range(len(texts))]
    return list(map(Question, texts, choices, _answers(table, answer[0], choices), strict=True))
