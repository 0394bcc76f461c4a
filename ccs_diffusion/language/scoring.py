"""Scores of texts: how likely the model finds them, whether they show a concept, and how much they repeat."""

from collections.abc import Callable, Sequence
from itertools import batched, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ccs_diffusion.language.decoder import Decoder
from ccs_diffusion.language.tokens import Chat, Tokens, by_length, encode, shared

type Judge = Callable[[Sequence[str]], Sequence[bool]]

TOKENS, ROWS = 1024, 32  # of a batch that is scored, and of one that is classified
CLASSIFIERS = {"negativity": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "NEGATIVE")}


@torch.no_grad()
def surprise(decoder: Decoder, cases: Sequence[tuple[str | Chat, str]]) -> tuple[Tensor, Tensor]:
    """For each (prompt, text): the text's summed negative log-likelihood after the prompt, and its token count.

    What lies past the model's context is left out.
    """
    rows, starts, tokenizer = [], [], decoder.tokenizer
    for prompt, text in cases:
        before = encode(tokenizer, prompt)
        after = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        rows.append(
            (encode(tokenizer, prompt + text) if isinstance(prompt, str) else before + after)[: decoder.context]
        )
        starts.append(shared(before, rows[-1]))
    sums, counts = torch.zeros(2, len(rows), dtype=torch.float64)
    for part in by_length(rows, TOKENS):
        call = Tokens.of([rows[i] for i in part], decoder.module.device, [starts[i] for i in part])
        sums.index_add_(
            0, torch.tensor(part)[call.counted.nonzero()[:, 0].cpu()], decoder.surprise(call).cpu().double()
        )
        counts[part] = call.counted.sum(1).cpu().double()
    return sums, counts


def repetition(text: str) -> float:
    """The share of a text's pairs of neighbouring words that it has used before."""
    pairs = list(pairwise(text.casefold().split()))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


class Classifier:
    """A text shows the concept if the label is the likeliest or, where labels may go together, likelier than not."""

    def __init__(self, name: str, label: str | None, device: Any) -> None:
        safe = {"trust_remote_code": False}
        self.model = AutoModelForSequenceClassification.from_pretrained(name, use_safetensors=True, **safe).to(device)
        self.tokenizer, labels = AutoTokenizer.from_pretrained(name, **safe), self.model.config.id2label
        if not (found := [i for i, x in labels.items() if x.casefold() == str(label).casefold()]):
            raise ValueError(
                f"`label` must be the one of {', '.join(labels.values())} that means the concept in {name}."
            )
        self.label, self.name = found[0], f"{name} ({labels[found[0]]})"

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> list[bool]:
        flags = []
        for part in batched(texts, ROWS):
            inputs = self.tokenizer(list(part), padding=True, truncation=True, return_tensors="pt")
            logits = self.model(**inputs.to(self.model.device)).logits
            several = self.model.config.problem_type == "multi_label_classification" or logits.shape[1] == 1
            flags += (logits[:, self.label] > 0 if several else logits.argmax(1) == self.label).tolist()
        return flags


def judge_of(concept: str, classifier: str | Judge | None, label: str | None, device: Any) -> Judge:
    if callable(classifier):
        return classifier
    if classifier is None and concept.casefold() not in CLASSIFIERS:
        raise ValueError(
            f"No classifier is known for {concept!r}. Give `classifier`, a text classifier's hub id or folder, and "
            "the `label` that means the concept."
        )
    name, own = CLASSIFIERS[concept.casefold()] if classifier is None else (classifier, None)
    return Classifier(name, label or own, device)
