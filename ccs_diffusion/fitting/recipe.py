"""How a concept is fitted, checked."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from ccs_diffusion.core.training import Training
from ccs_diffusion.fitting.losses import Loss, LossSpec, weighted
from ccs_diffusion.methods import METHODS

MOST_RANK, AUTO_RANK = 256, 32


@dataclass(frozen=True)
class Recipe:
    method: str
    rank: int  # with `choose_rank`, the most
    choose_rank: bool
    seed: int
    losses: dict[Loss, float]  # empty where nothing is trained
    training: Training
    gate: bool

    @classmethod
    def of(
        cls,
        method: str,
        rank: int | Literal["auto"],
        seed: int,
        loss: LossSpec | None,
        training: Mapping[str, Any] | None,
        gate: bool,
        more_losses: Mapping[str, Loss],
    ) -> Self:
        if method not in METHODS:
            raise ValueError(f"`method` must be one of {', '.join(map(repr, METHODS))}, not {method!r}.")
        if rank != "auto" and not (isinstance(rank, int) and 1 <= rank <= MOST_RANK):
            raise ValueError(f"`rank` must be 'auto' or a whole number from 1 to {MOST_RANK}, not {rank!r}.")
        if rank == "auto" and not METHODS[method].ours:
            raise ValueError(f"`rank='auto'` chooses a subspace, and {method!r} has none. Give a number.")
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ValueError(f"`seed` must be a whole number from 0 up, not {seed!r}.")
        if not (own := METHODS[method].loss) and (loss is not None or training):
            raise ValueError(f"`method={method!r}` trains nothing. For `loss` or `training`, use method='adapter'.")
        known = [field.name for field in fields(Training)]
        if unknown := set(training or {}) - set(known):
            raise ValueError(f"`training` has no `{unknown.pop()}`. Its keys are: {', '.join(known)}.")
        settings = Training(**{"learning_rate": METHODS[method].learning_rate, **(training or {})})
        if settings.free and method != "adapter":
            raise ValueError("`free` is for method='adapter'. Leave it out.")
        losses = weighted(own if loss is None else loss, more_losses) if own else {}
        return cls(method, AUTO_RANK if rank == "auto" else rank, rank == "auto", seed, losses, settings, bool(gate))

    def describe(self) -> dict[str, Any]:
        losses = [[getattr(loss, "__name__", type(loss).__name__), float(w)] for loss, w in self.losses.items()]
        trained = {"loss": losses, "training": asdict(self.training)} if losses else {}
        return {"method": self.method, "rank": "auto" if self.choose_rank else self.rank, "seed": self.seed} | trained
