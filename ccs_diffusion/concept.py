"""A fitted concept, and the edits that can be made with it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from html import escape
from numbers import Real
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from ccs_diffusion import storage
from ccs_diffusion.core.gate import Gate
from ccs_diffusion.core.maps import Map, Move
from ccs_diffusion.core.steers import Delta, LowRank, Projection, Steer, Units
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.token_gate import TokenGate
from ccs_diffusion.core.trees import moved
from ccs_diffusion.templates import Kind

type Span = tuple[float, float]
type Strength = float | Sequence[float]

BASELINES = (Units, Projection, LowRank, Delta)
MOVES = {"remove": ["remove"], "add": ["add"], "replace": ["remove", "add replacement"]}  # that make up each edit


@dataclass(frozen=True)
class Model:
    """What a concept was fitted on."""

    name: str
    architecture: dict[str, Any]  # must be the same wherever the concept is used
    matrices: list[str]  # a sample of the weights, to tell checkpoints apart
    corners: Tensor  # [matrices, 4]
    precision: float


@dataclass(frozen=True)
class Checks:
    """A fit's figures on captions that it held out."""

    held_out_pairs: int  # 0 if there were too few pairs to spare any; the figures are then on the fitted ones
    explained: float  # share of the pairs' difference in the model's prediction that the edit undoes
    explained_by_site: dict[str, float]  # the same for each site's own output, by the default map
    reaction: float | None  # how far the concept moves the prediction; 1 is as far as an unrelated caption does
    gate_hits: float | None  # share of captions with the concept that open the gate
    false_alarms: float | None  # share of neutral captions that do
    keep_false_alarms: dict[str, float]  # the same for each neighbour's captions
    left_out: list[str]  # neutral captions that were taken to name the concept
    loss_before: float | None  # of a trained method: its loss at the closed-form start
    loss_after: float | None
    warnings: list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Concept:
    """Made by `fit_concept` or `Concept.load`. Its three edits go in the `edits=[...]` of a call, and take:

    strength: 0 changes nothing, and 1 is the full edit. A list gives one value per concept coordinate.
    window: The noise levels to edit, from high to low; 1 is pure noise. All of them by default.
    timesteps: The same in the model's own units, such as (999, 400).
    blocks: Names from `sites`, their beginnings such as "up_blocks.1", or patterns with *. All by default.
    gate: False edits every picture, also those in which the gate does not find the concept. It is
        on by default, but for a baseline.
    """

    name: str
    kind: Kind
    model: Model
    settings: dict[str, Any]
    moves: dict[str, Move]
    gate: Gate | TokenGate | None
    checks: Checks
    captions: dict[str, list[str]]  # some of the fit's: "with", "without" and "keep"
    path: str | None = field(default=None, metadata={"stored": False})  # the file it was loaded from

    def remove(
        self,
        strength: Strength = 1.0,
        *,
        window: Span | None = None,
        timesteps: Span | None = None,
        blocks: Iterable[str] | None = None,
        gate: bool | None = None,
    ) -> Edit:
        """The edit that takes the concept out."""
        return Edit.of(self, "remove", strength, window, timesteps, blocks, gate)

    def replace(
        self,
        strength: Strength = 1.0,
        *,
        window: Span | None = None,
        timesteps: Span | None = None,
        blocks: Iterable[str] | None = None,
        gate: bool | None = None,
    ) -> Edit:
        """The edit that puts the fit's `replace_with` where the concept would be.

        An object's default window starts once the layout has formed.
        """
        if "add replacement" not in self.moves:
            raise ValueError(f"{self.label} has no replacement. Fit it again with `replace_with=`.")
        return Edit.of(self, "replace", strength, window, timesteps, blocks, gate)

    def add(
        self,
        strength: Strength = 1.0,
        *,
        window: Span | None = None,
        timesteps: Span | None = None,
        blocks: Iterable[str] | None = None,
    ) -> Edit:
        """The edit that puts the concept into every picture."""
        if "add" not in self.moves:
            raise ValueError(f"{self.label} is a baseline's, which only removes. Fit it with the default method.")
        return Edit.of(self, "add", strength, window, timesteps, blocks, gate=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        self.save_all([self], path)

    @staticmethod
    def save_all(concepts: Iterable[Concept], path: str | PathLike[str]) -> None:
        """Write several concepts to one file."""
        concepts = list(concepts)
        if not concepts or not all(isinstance(concept, Concept) for concept in concepts):
            raise ValueError(f"`save_all` takes a list of one or more concepts, not {concepts!r:.80}.")
        storage.save(concepts, path)

    @staticmethod
    def load_all(path: str | PathLike[str]) -> list[Concept]:
        concepts = storage.load(path, (Concept, Model, Checks, Gate, TokenGate, Move, Map, Subspace, *BASELINES))
        return [replace(concept, path=str(path)) for concept in concepts]

    @classmethod
    def load(cls, path: str | PathLike[str], name: str | None = None) -> Concept:
        """The file's only concept, or the one with this name."""
        concepts = cls.load_all(path)
        if len(chosen := [concept for concept in concepts if name in (None, concept.name)]) != 1:
            names = ", ".join(repr(concept.name) for concept in concepts)
            raise ValueError(f"{path} holds {names}. Choose one by its name, or take all with `Concept.load_all`.")
        return chosen[0]

    @property
    def sites(self) -> list[str]:
        return self.moves["remove"].sites

    @property
    def rank(self) -> int:
        """The number of concept coordinates, at the site that has the most."""
        return self.moves["remove"].rank

    @cached_property
    def checksum(self) -> str:
        """Of everything that decides what its edits do. Saving and loading leave it as it is."""
        return storage.checksum([self.moves, self.gate])

    @property
    def label(self) -> str:
        return f"The concept {self.name!r}" + (f" in {self.path}" if self.path else "")

    def __repr__(self) -> str:
        return f"Concept({self.name!r}, kind={self.kind!r}, model={self.model.name!r})"

    def _facts(self) -> list[tuple[str, str]]:
        checks, settings, removal = self.checks, self.settings, self.moves["remove"]
        rows = {
            "concept": f"{self.name} ({self.kind})",
            "replace": settings["replace_with"] and f"with {settings['replace_with']}",
            "model": f"{self.model.name} ({self.model.architecture['family']}, {len(self.sites)} sites)",
            "method": settings["method"] + f", rank {self.rank}, gain {removal.gain:.2f}" * bool(removal.maps),
            "captions": f"{settings['pairs']} pairs ({checks.held_out_pairs} held out), "
            f"{settings['background']} background",
            "loss": checks.loss_before is not None and f"{checks.loss_before:.4g} to {checks.loss_after:.4g}, held out",
            "explained": f"{checks.explained:.0%} of the difference",
            "reaction": checks.reaction is not None and f"{checks.reaction:.2f} (1 is an unrelated caption's)",
            "gate": checks.gate_hits is not None
            and f"{checks.gate_hits:.0%} hits, {checks.false_alarms:.1%} false alarms",
        }
        facts = [(key, value) for key, value in rows.items() if value]
        facts += [("keep", f"{name}: {share:.0%} false alarms") for name, share in checks.keep_false_alarms.items()]
        return facts + [("warning", text) for text in checks.warnings]

    def summary(self) -> str:
        """The fit's settings, checks and warnings, to read."""
        return "\n".join(f"{key:<10} {value}" for key, value in self._facts())

    def _repr_html_(self) -> str:
        rows = "".join(f'<tr><th>{key}<td style="text-align:left">{escape(value)}' for key, value in self._facts())
        sites = self.checks.explained_by_site.items()
        bars = "".join(f'<tr><td>{escape(site)}<td><meter value="{x:.3f}"></meter> {x:.0%}' for site, x in sites)
        return f"<table>{rows}</table><details><summary>Explained by site</summary><table>{bars}</table></details>"


def _finite(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _check_span(name: str, span: Any, example: Span) -> None:
    if not isinstance(span, Sequence) or len(span) != 2 or not all(_finite(x) and x >= 0 for x in span):
        raise ValueError(f"`{name}` must be two finite numbers from 0 up, such as {example}, not {span!r}.")
    if span[0] < span[1]:
        raise ValueError(f"`{name}={span}` is backwards: it runs from high noise to low. Use {span[::-1]}.")


def _in_block(site: str, block: Any) -> bool:
    return isinstance(block, str) and (site == block or fnmatchcase(site, block) or fnmatchcase(site, f"{block}.*"))


@dataclass(frozen=True)
class Edit:
    """One use of a concept in one call. Made by `Concept.remove`, `add` and `replace`."""

    concept: Concept
    action: str
    strength: float | tuple[float, ...]
    window: Span | None
    timesteps: Span | None
    blocks: tuple[str, ...] | None
    gate: bool

    @classmethod
    def of(
        cls, concept: Concept, action: str, strength: Any, window: Any, timesteps: Any, blocks: Any, gate: bool | None
    ) -> Edit:
        strength = strength.tolist() if hasattr(strength, "tolist") else strength
        rank = max(concept.moves[name].rank for name in MOVES[action])
        knobs = isinstance(strength, list | tuple)
        if not (len(strength) == rank and all(map(_finite, strength)) if knobs else _finite(strength)):
            raise ValueError(
                f"`strength` must be a finite number, such as 1.0, or one for each of the {rank} concept coordinates, "
                f"not {strength!r:.200}."
            )
        if window is not None and timesteps is not None:
            raise ValueError("`window` and `timesteps` say the same in different units. Give only one.")
        if timesteps is not None:
            _check_span("timesteps", timesteps, (999, 400))
        if window is not None:
            _check_span("window", window, (1.0, 0.4))
            if window[0] > 1:
                raise ValueError(f"`window={window}` must lie between 1 and 0. For model units, use `timesteps=`.")
        if blocks is not None:
            blocks = (blocks,) if isinstance(blocks, str) else tuple(blocks)
            for block in blocks or [blocks]:
                if not any(_in_block(site, block) for site in concept.sites):
                    raise ValueError(
                        f"{block!r} in `blocks` matches no site of {concept.name!r}. Give names from `concept.sites`, "
                        f"such as {concept.sites[-1]!r}, or their beginnings."
                    )
            if not any(_in_block(site, x) for x in blocks for site in concept.moves[MOVES[action][-1]].sites):
                raise ValueError(f"`{action}()` puts nothing in at {blocks}. Add a later site to `blocks`.")
        if gate and not concept.gate:
            raise ValueError(f"{concept.label} was fitted with `gate=False`, and has no gate. Fit it again with one.")
        gate = bool(concept.gate and concept.moves["remove"].maps) if gate is None else gate
        window, timesteps = (span and (float(span[0]), float(span[1])) for span in (window, timesteps))
        strength = tuple(map(float, strength)) if knobs else float(strength)
        return cls(concept, action, strength, window, timesteps, blocks, bool(gate))

    @property
    def moves(self) -> list[Move]:
        return [self.concept.moves[name] for name in MOVES[self.action]]

    @property
    def idle(self) -> bool:
        return not any(self.strength if isinstance(self.strength, tuple) else [self.strength])

    def acts_at(self, site: str) -> bool:
        return self.blocks is None or any(_in_block(site, block) for block in self.blocks)

    def knobs(self, move: Move) -> Tensor:
        """What each concept coordinate's move is multiplied by."""
        each = self.strength if isinstance(self.strength, tuple) else [self.strength] * move.rank
        return move.gain * torch.tensor(each, dtype=torch.float32)

    def maps(self, device: torch.device) -> dict[str, list[Map]]:
        """By site, the map of each of its moves at full scale."""
        moves = [(move.on(device), moved(self.knobs(move), device)) for move in self.moves]
        sites = filter(self.acts_at, self.moves[0].maps)
        return {site: [move.maps[site].scaled(knobs) for move, knobs in moves if site in move.maps] for site in sites}

    def steers(self, device: torch.device) -> dict[str, tuple[Steer, Tensor]]:
        """By site, a baseline's edit and its strength."""
        knobs = moved(self.knobs(move := self.moves[0]), device)
        return {site: (steer, knobs) for site, steer in move.on(device).steers.items() if self.acts_at(site)}

    @property
    def order(self) -> str:
        """Sums are rounded in order. Sorting edits by this makes the result independent of the user's order."""
        return repr((self.describe(), self.concept.checks.explained))

    def describe(self) -> dict[str, Any]:
        """The edit as plain data."""
        return vars(self) | {"concept": self.concept.name}

    def stamped(self) -> dict[str, Any]:
        """The same, with what tells its concept from another of that name."""
        return self.describe() | {"checksum": self.concept.checksum}


def listed(edits: Edit | Iterable[Edit] | None) -> list[Edit]:
    edits = list(edits) if isinstance(edits, Iterable) else [] if edits is None else [edits]
    for e in edits:
        if not isinstance(e, Edit):
            raise TypeError(f"An edit, such as `concept.remove()`, is expected, not {e!r:.80}.")
    return edits


def some(concepts: Iterable[Concept]) -> list[Concept]:
    if not (concepts := list(concepts)):
        raise ValueError("`concepts` is empty. Give a list of fitted concepts.")
    return concepts
