"""Which token of one caption's text stream stands for which token of its twin's."""

from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache

import torch
from torch import Tensor


def _last_pad(row: tuple[int, ...], start: int, longer: tuple[int, ...]) -> int:
    """Where padding ends: the first after `start`, as two encoders' tokens are padded twice. Else the row's end.

    Padding is a run of a token that the row has more of than the row of the `longer` caption.
    """
    more = Counter(row) - Counter(longer)
    ends = [i for i in range(1, len(row)) if row[i - 1] == row[i] in more and row[i + 1 : i + 2] != (row[i],)]
    return min(ends, key=lambda i: (i < start, i), default=len(row) - 1)


@lru_cache(maxsize=256)
def align(own: tuple[int, ...], other: tuple[int, ...], to_padding: bool) -> list[int]:
    """A position in `other` for each of `own`: shared runs match, and differing words match in proportion.

    A word that `other` lacks matches the next token, or with `to_padding` a pad. The next token is often another
    object, so an edit of the words themselves would learn to leave a vague one behind.
    """
    twins = []
    for change, i, i_end, j, j_end in SequenceMatcher(None, own, other, autojunk=False).get_opcodes():
        if to_padding and change == "delete":
            j = j_end = _last_pad(other, j, own)
        twins += [min(j + step * (j_end - j) // (i_end - i), len(other) - 1) for step in range(i_end - i)]
    return twins


def twin_tokens(ids: Sequence[Sequence[int]] | None, rows: int, length: int, to_padding: bool = False) -> Tensor:
    """[rows, length]: for rows in twos, each token's position in the other row. Past a row's end it is its own."""
    twins = torch.arange(length).repeat(rows, 1)
    for row, own in enumerate(ids or ()):
        aligned = align(tuple(own[:length]), tuple((ids or ())[row ^ 1][:length]), to_padding)
        twins[row, : len(aligned)] = torch.tensor(aligned)
    return twins


def token_weights(ids: Sequence[Sequence[int]] | None, rows: int, length: int) -> Tensor:
    """[rows, length]: how likely each token is to be sampled. Hundreds of pads count about as much as the words."""
    weights = torch.zeros(rows, length) if ids else torch.ones(rows, length)
    for row, own in enumerate(ids or ()):
        counts = Counter(own := own[:length])
        weights[row, : len(own)] = torch.tensor([counts[token] ** -0.5 for token in own])
    return weights
