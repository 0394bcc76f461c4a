"""Applies edits during one generation: look first, then edit the rows whose gates opened."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ccs_diffusion.concept import Edit
from ccs_diffusion.core.gate import Gate, evidence
from ccs_diffusion.core.maps import Change, Map, Stack, Stacks, steered
from ccs_diffusion.core.moments import clip_outliers
from ccs_diffusion.core.sites import Activations, Tap, on_rows
from ccs_diffusion.core.steers import Steer
from ccs_diffusion.core.trees import moved
from ccs_diffusion.diffusion.calls import Call
from ccs_diffusion.diffusion.denoiser import Denoiser, is_image
from ccs_diffusion.diffusion.placing import Placed, clearing, in_place, layout_level
from ccs_diffusion.diffusion.reweighting import Reweighting

EDGE = 1e-5  # a window takes in a level that rounding puts just outside it


class GateReading(NamedTuple):
    """What one edit's gate made of one picture. A concept that has no gate has no score."""

    concept: str
    opened: bool  # always True for an edit with gate=False
    score: float | None  # about 0 for a neutral prompt and 1 for one with the concept
    threshold: float | None


class _Look:
    """Reads every gate's evidence at one site."""

    def __init__(self, directions: Tensor, rows: slice) -> None:
        self.directions, self.rows = directions, rows
        self.evidence: Tensor | None = None  # [pictures, edits]

    def __call__(self, seen: Activations) -> Tensor:
        self.evidence = evidence(clip_outliers(seen.output[self.rows]), self.directions)
        return seen.output


def _edit(changes: Sequence[Change], steers: Sequence[Tap], rows: slice, seen: Activations) -> Tensor:
    """Edits the output in place. A row whose gates are all closed, or out of their windows, has 0 added."""
    for change in [change(seen) for change in changes]:  # each reads the unedited activations
        seen.output[rows].add_(change)
    for steer in steers:  # one after another, as their authors combine them
        seen = seen._replace(output=on_rows(steer, rows, seen))
    return seen.output


class Steering:
    """The state of one call. Past the gates' decision, nothing is read back from the device."""

    def __init__(self, pipe: Any, denoiser: Denoiser, edits: Sequence[Edit], pictures: int) -> None:
        self.denoiser, self.schedule, self.scheduler = denoiser, denoiser.schedule, pipe.scheduler
        self.edits, self.pictures = [*edits, *clearing(edits)], pictures
        self.windows = torch.empty(0)  # [edits, 2], set once the scheduler has its timesteps
        self.partial = any(e.window or e.timesteps or in_place(e) for e in edits)
        self.readings: list[list[GateReading]] = []  # empty until the gates have decided
        self.stacks: Stacks | None = None
        self.placed: list[tuple[str, Placed]] = []
        self.times: list[Tensor] = []
        self.steers: list[tuple[str, int, Steer, Tensor]] = []
        self.reweighting: Reweighting | None = None

    def _window(self, e: Edit) -> tuple[float, float]:
        high, low = self.schedule.level(torch.tensor(e.timesteps)).tolist() if e.timesteps else e.window or (1, 0)
        if in_place(e) and not (e.window or e.timesteps):
            high = layout_level(self.schedule, self.scheduler.timesteps.cpu())
        # Flow families hand their timestep over in the model's own type, and bfloat16 has only eight bits.
        edge = EDGE + (torch.finfo(self.denoiser.module.dtype).eps if self.schedule.flow else 0)
        return high + edge, low - edge

    def _inside(self, t: Tensor) -> Tensor:
        """Whether each of the timesteps is in each edit's window: [timesteps, edits]."""
        level, (high, low) = self.schedule.level(t)[:, None], moved(self.windows, t.device).T
        return (low <= level) & (level <= high)

    def _require_steps(self, t: Tensor) -> None:
        for e, covered in zip(self.edits, self._inside(t).any(0).tolist(), strict=True):
            if not covered:
                steps = ", ".join(f"{b:.3f} (t={x:.0f})" for x, b in zip(t, self.schedule.level(t), strict=True))
                raise ValueError(
                    f"The window {e.window or e.timesteps} of {e.concept.name!r} covers no step. This generation's "
                    f"noise levels are {steps}. Widen the window, or take more steps."
                )

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self.denoiser.intercepted(self._handle, self._run):
            yield
        if not self.readings:
            raise RuntimeError("The pipeline never called its denoiser as a module, so no edit was applied.")
        if self.partial:  # the stock call may start after the schedule's beginning, or stop before its end
            self._require_steps(torch.cat(self.times))

    def _handle(self, call: Call, run: Callable[[Call], Any]) -> Any:
        if self.partial:
            self.times.append(call.time[:1])
        if not self.readings:
            output = self._look(call, run)
            if output is not None and not self.due:
                return output
        if not self.due:
            return run(call)
        with self.denoiser.tapped(call, self.taps(call)) as edited:
            return self._run(edited, run)

    def _run(self, call: Call, run: Callable[[Call], Any]) -> Any:
        return self.reweighting(call, run, self.active) if self.reweighting else run(call)

    def taps(self, call: Call) -> dict[str, Tap]:
        rows = call.prompted(self.pictures)
        band = self.schedule.band(t := call.time[rows])
        self.active = self.opened * self._inside(t) if self.partial else self.opened  # [pictures, edits], 0 or 1
        changes, steers = defaultdict[str, list[Change]](list), defaultdict[str, list[Tap]](list)
        for site, change in self.stacks.changes(band, self.active, rows).items() if self.stacks else ():
            changes[site].append(change)
        for site, placed in self.placed:
            changes[site].append(partial(placed, rows, band, self.active))
        for site, i, steer, strength in self.steers:
            steers[site].append(partial(steered, steer, band, strength * self.active[:, i]))
        return {site: partial(_edit, changes[site], steers[site], rows) for site in [*changes, *steers]}

    def _look(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """Run the first call unedited, and read every gate from it. With no gate to read, nothing is run."""
        if self.partial:
            self.windows = torch.tensor([self._window(e) for e in self.edits])
            self._require_steps(self.scheduler.timesteps)
        rows, device = call.prompted(self.pictures), call.device
        gates = {i: gate for i, e in enumerate(self.edits) if isinstance(gate := e.concept.gate, Gate)}
        output, sums = None, [dict[int, float]()] * self.pictures
        if gates:
            looks = {
                site: _Look(moved(torch.stack([gate.directions[site] for gate in gates.values()], dim=1), device), rows)
                for site in next(iter(gates.values())).directions
            }
            with self.denoiser.tapped(call, looks) as watched:
                output = run(watched)
            found = {site: look.evidence for site, look in looks.items() if look.evidence is not None}
            if missed := [site for site in looks if site not in found]:
                raise ValueError(
                    f"The denoiser skipped {missed[0]}, so it cannot be edited. Turn off caching of blocks."
                )
            sums = [dict(zip(gates, row, strict=True)) for row in torch.stack(list(found.values())).sum(0).tolist()]
        self.readings = [[self._reading(e, row.get(i, 0)) for i, e in enumerate(self.edits)] for row in sums]
        self._prepare(device)
        return output

    def _prepare(self, device: torch.device) -> None:
        """Stack, at each site, the edits that have something to do."""
        opened = torch.tensor([[reading.opened for reading in row] for row in self.readings])
        opened &= torch.tensor([not e.idle for e in self.edits])
        self.due = sorted(opened.any(0).nonzero().flatten().tolist(), key=lambda i: self.edits[i].order)
        self.opened, self.windows = moved([opened.float(), self.windows], device)
        maps = defaultdict[str, list[tuple[int, Map]]](list)
        for i, e in ((i, self.edits[i]) for i in self.due):
            for site, own in e.maps(device).items():
                if in_place(e) and is_image(site):
                    self.placed.append((site, Placed(i, removal=own[0], adding=own.pop())))
                maps[site] += [(i, g) for g in own]
            self.steers += [(site, i, *steer) for site, steer in e.steers(device).items()]
        self.stacks = Stacks({site: Stack.of(own) for site, own in maps.items()}) if maps else None
        if weighty := {i: self.edits[i] for i in self.due if self.edits[i].moves[0].weights}:
            self.reweighting = Reweighting(self.denoiser.weights, weighty)

    @staticmethod
    def _reading(e: Edit, summed: float) -> GateReading:
        if not isinstance(gate := e.concept.gate, Gate):
            return GateReading(e.concept.name, True, None, None)
        score = summed + gate.offset
        return GateReading(e.concept.name, not (e.gate and score < gate.threshold), score, gate.threshold)
