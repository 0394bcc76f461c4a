"""The background of a model: run once, then shared by every concept fitted on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ccs_diffusion import cache
from ccs_diffusion.core.background import Background, Whitening
from ccs_diffusion.core.tokens import Packed

REVISION = 5  # of what a survey holds and how it is taken: raise it, and older ones in the cache go unused


@dataclass(frozen=True)
class Survey:
    key: str  # a hash of all that it depends on
    sites: dict[str, Background]
    # For pictures.
    looked_at: list[int] = field(default_factory=list)  # positions in the background followed by the placebos
    looks: dict[str, list[Packed]] = field(default_factory=dict)  # what the gate keeps of those captions
    spread: float = 0.0  # the mean squared difference between the first predictions of two unrelated captions
    # For text: the covariance of the log-likelihood's gradient, by site.
    fisher: dict[str, Whitening] = field(default_factory=dict)


_latest: WeakKeyDictionary[Any, Survey] = WeakKeyDictionary()  # by model


def remembered(model: Any, key: str, take: Callable[[], Survey]) -> Survey:
    """From memory, from the cache on disk, or taken now. All three are identical."""
    if model in _latest and _latest[model].key != key:
        del _latest[model]  # at real size, two do not fit in memory comfortably
    if not (known := _latest.get(model) or cache.read(key, (Survey, Background, Whitening, Packed))):
        cache.write(key, known := take())
    return _latest.setdefault(model, known)
