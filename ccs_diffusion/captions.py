"""From what the user says about a concept to the captions that its fit needs."""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice

from ccs_diffusion.request import MOST_CAPTIONS, Request, texts
from ccs_diffusion.templates import (
    KINDS,
    Kind,
    Pair,
    fill,
    mentions,
    shipped_background,
    stand_ins,
    swap,
    templates,
)

PER_NAME = 8  # captions for each alias and each neighbour
NEIGHBOURS = 64  # captions for all the neighbours, past which each gets fewer
SIDE_BY_SIDE = 16  # the most pairs that have the concept next to a neighbour
PLACEBOS = 128  # or as many as there are background captions, if that is fewer


@dataclass(frozen=True)
class Captions:
    pairs: list[Pair]  # shuffled
    keep: dict[str, list[str]]  # by neighbour
    names: list[str]  # a caption with one of these words is not neutral
    swapped: list[Pair]  # (with the replacement in the concept's place, without)
    unpaired: list[Pair]  # (source, target): the shorter set repeats, and the two of a row share only their noise


def side_by_side(source: Sequence[str], target: Sequence[str]) -> list[Pair]:
    return list(islice(zip(cycle(source), cycle(target)), max(len(source), len(target))))


class Planner:
    """`tokens` gives, for each of a model's tokenizers, a caption's tokens and how many of them it reads."""

    def __init__(self, tokens: Callable[[str], list[tuple[list[int], int]]], seed: int) -> None:
        self.tokens, self.seed = tokens, seed

    def _fits(self, *captions: str) -> bool:
        return all(len(ids) <= limit for caption in captions for ids, limit in self.tokens(caption))

    def _require_fit(self, where: str, captions: Iterable[str]) -> None:
        if long := next((caption for caption in captions if not self._fits(caption)), None):
            length, limit = max(((len(ids), limit) for ids, limit in self.tokens(long)), key=lambda x: x[0] - x[1])
            raise ValueError(
                f"In {where}, {long!r:.200} has {length} tokens, past the tokenizer's limit of {limit}. What lies "
                "beyond is cut off and never seen. Shorten the caption."
            )

    def _made(
        self,
        rng: random.Random,
        kind: Kind,
        words: Sequence[str],
        count: int | None = None,
        *,
        avoid: Sequence[str] = (),
        others: Sequence[str] = (),
    ) -> list[Pair]:
        """Shipped pairs for the words: from every frame, or from `count` frames drawn at random."""
        frames = [frame for frame in templates(kind)["pairs"] if not others or "{other}" in frame[0]]
        frames = [frame for frame in frames if not mentions(re.sub(r"{\w+}", "", frame[1]), avoid)]
        frames, things = rng.sample(frames, len(frames)), stand_ins("object", avoid)
        filled = fill(islice(cycle(frames), count or len(frames)), words, others or rng.sample(things, len(things)))
        return [pair for pair in filled if self._fits(*pair) and self.tokens(pair[0]) != self.tokens(pair[1])]

    def generic(self, background: Iterable[str] | None) -> tuple[list[str], list[str]]:
        """The background and the placebos. They are the same for every concept, so that they are run once."""
        if background is None:
            background = list(filter(self._fits, shipped_background()))
        else:
            self._require_fit("`background`", background := texts("background", background, MOST_CAPTIONS))
        if len(set(background)) < 2:
            raise ValueError("The background needs at least 2 different captions that fit the tokenizer; 64 is good.")
        rng, each = random.Random(self.seed), min(PLACEBOS, len(background)) // len(KINDS)
        return background, [text for k in KINDS for text, _ in self._made(rng, k, templates(k)["placebos"], each)]

    def plan(self, request: Request, rounds: int = 1) -> Captions:
        """`rounds` is how often each shipped frame is used, with other things beside the concept each time."""
        name, kind, rng = request.name, request.kind, random.Random(self.seed)
        self._require_fit("a pair", chain(*request.pairs))
        self._require_fit("`source` or `target`", request.source + request.target)
        for present, absent in request.pairs:
            if self.tokens(present) == self.tokens(absent):
                raise ValueError(
                    f"{present!r} and {absent!r} are identical to this model's tokenizer. Reword the pair."
                )
        unpaired = side_by_side(request.source, request.target)

        # With the user's captions the name is only a label, unless it is what sets their two sides apart.
        own = request.pairs or unpaired
        named = not own or sum(mentions(a, [name]) - mentions(b, [name]) for a, b in own) > len(own) / 4
        names = [name, *request.aliases] if named else request.aliases
        given = request.pairs or ([] if named else unpaired)

        pairs = list(given) or list(
            dict.fromkeys(pair for _ in range(rounds) for pair in self._made(rng, kind, [name], avoid=names))
        )
        if not pairs:
            raise ValueError(f"No shipped caption with {name!r:.200} fits the tokenizer's limit. Give shorter `pairs`.")
        pairs += [pair for alias in request.aliases for pair in self._made(rng, kind, [alias], PER_NAME, avoid=names)]
        things = [word for word, its in request.keep.items() if its == "object"]
        if kind == "object" and things and not given:  # so that the edit spares a neighbour in the same picture
            count = min(len(things) * PER_NAME // 2, SIDE_BY_SIDE)
            pairs += self._made(rng, kind, [name], count, avoid=names, others=rng.sample(things, len(things)))
        for shuffled in (pairs, unpaired):
            rng.shuffle(shuffled)

        each = min(max(NEIGHBOURS // max(len(request.keep) + len(request.neighbours), 1), 2), PER_NAME)
        keep = {
            word: [text for text, _ in self._made(rng, its, [word], each, avoid=names)]
            for word, its in request.keep.items()
        }
        for word, captions in request.neighbours.items():
            keep[word] = [text for text in captions if not mentions(text, names)][:each]
        return Captions(pairs, keep, names, self._swapped(pairs, names, request), unpaired)

    def _swapped(self, pairs: list[Pair], names: list[str], request: Request) -> list[Pair]:
        """Where the pairs never name the concept, or already swap it for this word, shipped frames serve."""
        if request.replace_with is None:
            return []
        swapped = []
        for present, absent in pairs:
            if found := [name for name in names if mentions(present, [name])]:
                swapped.append((swap(max(found, key=len), request.replace_with, present), absent))
        if not (
            swapped := [pair for pair in swapped if self._fits(*pair) and not mentions(pair[1], [request.replace_with])]
        ):
            return self._made(random.Random(self.seed), request.kind, [request.replace_with], avoid=names)
        return swapped
