"""The texts shipped in `prompts/language/`."""

import random
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

from ccs_diffusion.prompt_files import read_pairs
from ccs_diffusion.request import Request, checked_name, requests
from ccs_diffusion.templates import Pair

FOLDER = files("ccs_diffusion") / "prompts" / "language"
CONCEPTS = ("negativity", "rudeness", "formality")
KEYS = ("name", "pairs", "source", "target")


def shipped(name: str) -> list[str]:
    """The "background" passages, or the "neutral" ones, which no fit uses."""
    return (FOLDER / f"{name}.txt").read_text("utf-8").splitlines()


def shipped_pairs(name: str) -> list[Pair]:
    if name.casefold() not in CONCEPTS:
        raise ValueError(
            f"No pairs are shipped for {name!r}, only for {', '.join(CONCEPTS)}. Give `pairs` of texts, "
            "(with, without), that differ only in the concept; 32 is good."
        )
    return read_pairs(str(FOLDER / f"{name.casefold()}.tsv"))


def _words(concept: Any) -> dict[str, Any]:
    words = dict(concept) if isinstance(concept, Mapping) else {"name": concept}
    if unknown := set(words) - set(KEYS):
        raise ValueError(f"A language model's concept has no `{min(unknown)}`. Its keys are: {', '.join(KEYS)}.")
    if all(words.get(key) is None for key in KEYS[1:]):
        words["pairs"] = shipped_pairs(checked_name(words.get("name"), "style"))
    return words


def text_requests(concepts: Any) -> list[Request]:
    """Like a style, a text's concept is everywhere in it."""
    if isinstance(concepts, str | Mapping) or not isinstance(concepts, Iterable):
        raise TypeError(f"`concepts` must be a list, such as ['negativity', 'rudeness'], not {concepts!r:.80}.")
    return requests(map(_words, concepts), "style", ())


def openings(subjects: slice = slice(None)) -> dict[str, list[str]]:
    """Beginnings of opinions, "neutral" and "negative", in a fixed random order."""
    words = tomllib.loads((FOLDER / "openings.toml").read_text("utf-8"))
    chosen, rng = words.pop("subjects")[subjects], random.Random(0)
    filled = {tone: [frame.format(x) for frame in frames for x in chosen] for tone, frames in words.items()}
    return {tone: [x[0].upper() + x[1:] for x in rng.sample(texts, len(texts))] for tone, texts in filled.items()}
