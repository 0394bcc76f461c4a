"""Texts and chats as batches of token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ccs_diffusion.core.trees import map_tensors

type Chat = Sequence[Mapping[str, Any]]


def encode(tokenizer: Any, prompt: str | Chat, **options: Any) -> list[int]:
    """A chat goes through the model's template with the `options`. An empty text is the start of a document."""
    if isinstance(prompt, str):
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return tokenizer(prompt, verbose=False).input_ids or [start]
    if not isinstance(prompt, Sequence) or not prompt or not all(isinstance(x, Mapping) for x in prompt):
        raise TypeError(f"A prompt is a string, or a list of {{'role': ..., 'content': ...}}, not {prompt!r:.80}.")
    if not tokenizer.chat_template:
        raise ValueError(f"{tokenizer.name_or_path} has no chat template. Give the prompt as a string.")
    return tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=True, **options)[
        "input_ids"
    ]


def padded(rows: Sequence[Sequence[int]], pad: int, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and their attention mask."""
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    return ids.where(ids >= 0, pad), (ids >= 0).long()


def by_length(rows: Sequence[Sequence[int]], tokens: int) -> Iterator[list[int]]:
    """The rows' numbers, in batches of about that many tokens which need little padding."""
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    while order:
        size = max(tokens // len(rows[order[0]]), 1)
        yield order[:size]
        del order[:size]


def shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


@dataclass(frozen=True)
class Tokens:
    """A call of the model. Rows are padded on the right, which a causal model never sees."""

    ids: Tensor  # [rows, length]
    mask: Tensor
    start: Tensor  # [rows]: where the tokens that count begin. The first token never does

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], device: torch.device, start: Sequence[int] = ()) -> Self:
        starts = torch.tensor(start or [1] * len(rows), device=device).clamp(min=1)
        return cls(*padded(rows, 0, "right", device), starts)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def device(self) -> torch.device:
        return self.ids.device

    @property
    def lengths(self) -> Tensor:
        return self.mask.sum(1)

    @property
    def counted(self) -> Tensor:
        return self.mask.bool() & (torch.arange(self.ids.shape[1], device=self.device) >= self.start[:, None])

    def lists(self) -> list[list[int]]:
        return [row[:length] for row, length in zip(self.ids.tolist(), self.lengths.tolist(), strict=True)]

    def rows(self, index: slice | list[int]) -> Self:
        part = map_tensors(lambda x: x[index], self)
        longest = int(part.lengths.max())
        return replace(part, ids=part.ids[:, :longest], mask=part.mask[:, :longest])
