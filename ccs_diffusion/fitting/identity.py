"""Which model a concept was fitted on, and whether it suits another."""

import contextlib
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ccs_diffusion.concept import Concept, Model

SAMPLED = 48  # weight matrices per component

_passed: WeakKeyDictionary[Any, WeakKeyDictionary[Concept, Any]] = WeakKeyDictionary()  # by the edited module


def corners(matrices: list[Tensor]) -> Tensor:
    """Four numbers of each matrix, or NaN where offloading or quantising hides them."""
    rows = [p.detach()[-1].flatten()[:4] for p in matrices]
    readable = [len(row) == 4 and row.is_floating_point() and not row.is_meta for row in rows]
    hidden = torch.full((4,), torch.nan)
    return torch.stack([row.cpu().float() if known else hidden for row, known in zip(rows, readable, strict=True)])


@dataclass(frozen=True)
class Identity:
    name: str
    module: Any  # the one that is edited
    components: Mapping[str, Any]  # by name: it, and those that feed it
    architecture: Callable[[], dict[str, Any]]

    @property
    def precision(self) -> float:
        return torch.finfo(self.module.dtype).eps

    def _matrices(self) -> Iterator[dict[str, Tensor]]:
        """Each component's weight matrices by name. What fusing, LoRAs and IP-Adapters add is skipped."""
        for component, module in self.components.items():
            yield {
                f"{component}.{re.sub(r'_orig_mod\.|base_layer\.', '', name)}": p
                for name, p in module.named_parameters()
                if p.ndim > 1 and not re.search(r"to_(added_)?q?kv\.|lora_|\.processor\.|encoder_hid_proj", name)
            }

    def _stamp(self, weights: Sequence[weakref.ref[Tensor]]) -> list[Any]:
        """Differs once a component or one of the weights is replaced, moved or written to."""
        alive = [p for ref in weights if (p := ref()) is not None]
        return [*map(id, self.components.values()), *((p.data_ptr(), p.is_inference() or p._version) for p in alive)]

    def model(self) -> Model:
        sampled: dict[str, Tensor] = {}
        for matrices in self._matrices():
            names = list(matrices)
            sampled |= {names[i]: matrices[names[i]] for i in torch.linspace(0, len(names) - 1, SAMPLED).long()}
        return Model(self.name, self.architecture(), list(sampled), corners(list(sampled.values())), self.precision)

    def check(self, concepts: Sequence[Concept]) -> None:
        """Refuse a concept from another architecture, and warn of one from other weights.

        A concept that passed is not checked again until the weights that it was compared with change.
        """
        passed = _passed.setdefault(self.module, WeakKeyDictionary())
        if not (concepts := [c for c in concepts if c not in passed or passed[c][1] != self._stamp(passed[c][0])]):
            return
        here, matrices = self.architecture(), {key: p for each in self._matrices() for key, p in each.items()}
        current = cache(lambda names: corners([matrices[key] for key in names]))  # concepts mostly share their model
        for concept in concepts:
            model = concept.model
            for key in model.architecture | here:
                if model.architecture.get(key) != here.get(key):
                    raise ValueError(
                        f"{concept.label} was fitted on {model.name}, another architecture than {self.name}: {key} is "
                        f"{model.architecture.get(key, 'absent')} there and {here.get(key, 'absent')} here. "
                        f"Load {model.name}, or fit the concept again on this model."
                    )
            known = [i for i, key in enumerate(model.matrices) if key.split(".")[0] in self.components]
            names, then = tuple(model.matrices[i] for i in known), model.corners[known]
            rounding = max(model.precision, self.precision) * then.abs() + 1e-7  # of the coarser of the two types
            if set(names) <= set(matrices) and not ((then - current(names)).abs() > rounding).any():
                weights = [weakref.ref(matrices[key]) for key in names]
                passed[concept] = weights, self._stamp(weights)
            else:
                warnings.warn(
                    f"{concept.label} was fitted on another checkpoint ({model.name}) than this one ({self.name}): the "
                    "weights differ. The edit is applied, but check what it gives, or fit the concept again here.",
                    skip_file_prefixes=(str(Path(__file__).parents[1]), contextlib.__file__),
                )
