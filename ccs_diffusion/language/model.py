"""A stock causal language model and its tokenizer, with `fit_concept` and `edits=`."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ccs_diffusion.concept import Concept, Edit, listed, some
from ccs_diffusion.core.orthogonalise import Scheme
from ccs_diffusion.fitting.fit import ORTHOGONALITY
from ccs_diffusion.fitting.identity import corners
from ccs_diffusion.fitting.interference import interference
from ccs_diffusion.fitting.losses import LossSpec
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.language.capture import TextCapture
from ccs_diffusion.language.decoder import Decoder
from ccs_diffusion.language.fit import TextFitter
from ccs_diffusion.language.steering import editing
from ccs_diffusion.language.texts import text_requests
from ccs_diffusion.language.tokens import Chat, encode, padded
from ccs_diffusion.storage import checksum
from ccs_diffusion.templates import Pair

HUB = ("cache_dir", "local_files_only", "token", "force_download", "revision", "subfolder", "trust_remote_code")

_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()  # by model, which wrappers may share


class CCSLanguageModel:
    """Wraps a loaded model, which is neither copied nor changed."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer, self.decoder = model, tokenizer, Decoder(model, tokenizer)
        self._lock = _locks.setdefault(model, threading.RLock())

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any) -> Self:
        """Load a hub id or a folder. Keywords go to transformers; by default it reads only safetensors, in float32."""
        name, kwargs = str(pretrained_model_name_or_path), {"trust_remote_code": False} | kwargs
        defaults = {"use_safetensors": True} | ({} if "torch_dtype" in kwargs else {"dtype": torch.float32})
        model = AutoModelForCausalLM.from_pretrained(name, **defaults | kwargs)
        return cls(model, AutoTokenizer.from_pretrained(name, **{key: kwargs[key] for key in HUB if key in kwargs}))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.model.to(*args, **kwargs)
        return self

    def fit_concept(
        self,
        name: str,
        *,
        pairs: Iterable[Pair] | None = None,
        source: Iterable[str] | None = None,
        target: Iterable[str] | None = None,
        **options: Any,
    ) -> Concept:
        """Find a concept in this model. The same arguments give the same concept.

        Args:
            name: A label. Without `pairs`, one of "negativity", "rudeness" and "formality".
            pairs: (with, without) texts that differ only in the concept.
            source: For method="ot", texts with the concept.
            target: For method="ot", texts without it.
            options: Those of `fit_concepts`.
        """
        return self.fit_concepts([{"name": name, "pairs": pairs, "source": source, "target": target}], **options)[0]

    def fit_concepts(
        self,
        concepts: Iterable[str | Mapping[str, Any]],
        *,
        orthogonalise: Scheme = "joint",
        orthogonality: float = ORTHOGONALITY,
        background: Iterable[str] | None = None,
        method: str = "paired",
        loss: LossSpec | None = None,
        training: Mapping[str, Any] | None = None,
        rank: int | Literal["auto"] = 8,
        gate: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> list[Concept]:
        """Each concept is a shipped name, or a dictionary with "name" and "pairs", or "source" and "target".

        The other arguments are as for `CCSPipeline.fit_concepts`.
        """
        asked, recipe = text_requests(concepts), Recipe.of(method, rank, seed, loss, training, gate, {})
        with self._probing():
            return TextFitter(self.decoder, background, recipe, progress).fit(asked, orthogonalise, orthogonality)

    def interference(self, concepts: Iterable[Concept], *, seed: int = 0) -> Tensor:
        """[i, j]: the share of concept j that removing concept i takes with it, when i's gate is open."""
        self.decoder.identity.check(concepts := some(concepts))
        with self._probing():
            return interference(TextCapture(self.decoder, seed), concepts, seed)

    def fingerprint(self) -> dict[str, Any]:
        """Plain data that differs between models that would write other texts, wherever they were loaded from."""
        weights = corners([p for p in self.model.parameters() if p.ndim > 1])
        settings = {k: repr(x) for k, x in self.model.generation_config.to_diff_dict().items() if "version" not in k}
        return {"dtype": str(self.model.dtype), "checksum": checksum([weights, sorted(settings.items())])}

    @contextmanager
    def editing(self, edits: Edit | Iterable[Edit] | None) -> Iterator[Any]:
        """Yields the stock model, with the edits on for the length of the block."""
        with self._lock, editing(self.decoder, edits) if (edits := listed(edits)) else nullcontext():
            yield self.model

    def generate(
        self, prompts: str | Chat | Sequence[str | Chat], *, edits: Edit | Iterable[Edit] | None = None, **kwargs: Any
    ) -> Any:
        """A list of continuations, from one padded batch. A prompt is a string, or a chat as a list of messages.

        Keywords go to the stock `generate`. With `return_dict_in_generate`, its output is returned, with `texts`.
        """
        if kwargs.get("cache_implementation") == "paged":
            raise ValueError("A paged cache would read padding as text. Call `generate_batch` inside `lm.editing`.")
        given: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if not (
            rows := [encode(self.tokenizer, x) for x in ([given] if given and isinstance(given[0], Mapping) else given)]
        ):
            return []
        if (longest := max(map(len, rows))) >= self.decoder.context:
            raise ValueError(f"A prompt has {longest} tokens, and the model reads {self.decoder.context}. Shorten it.")
        ids, mask = padded(rows, self.decoder.pad, "left", self.model.device)
        defaults = {"pad_token_id": self.decoder.pad} | (
            {"tokenizer": self.tokenizer} if "stop_strings" in kwargs else {}
        )
        with self.editing(edits):
            output = self.model.generate(ids, attention_mask=mask, **defaults | kwargs)
        made = output if isinstance(output, Tensor) else output.sequences
        # Decoded alone, a continuation could lose the space that it starts with.
        wholes, starts = (self.tokenizer.batch_decode(x, skip_special_tokens=True) for x in (made, made[:, :longest]))
        texts = [whole[len(start) :] for whole, start in zip(wholes, starts, strict=True)]
        if isinstance(output, Tensor):
            return texts
        output.texts = texts
        return output

    def batches(
        self, prompts: Sequence[str | Chat], edits: Sequence[Edit], seed: int, size: int, generation: Mapping[str, Any]
    ) -> Iterator[list[str]]:
        """Continuations of `size` prompts at a time. The batch that starts at prompt i has the seed `seed + i`."""
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"`batch_size` must be a whole number from 1 up, not {size!r}.")
        settings = dict(generation) | {"return_dict_in_generate": False}
        for start in range(0, len(prompts), size):
            with self._lock, torch.random.fork_rng(range(torch.accelerator.device_count())):
                torch.manual_seed(seed + start)
                texts = self.generate(prompts[start : start + size], edits=edits, **settings)
            yield texts

    @contextmanager
    def _probing(self) -> Iterator[None]:
        if self.model.training:
            raise ValueError("The model is in training mode, where dropout would blur the fit. Call `model.eval()`.")
        with self._lock, torch.inference_mode(False), torch.no_grad():
            yield
