"""Diagnostics and sweeps as matplotlib figures."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

from ccs_diffusion.concept import Concept
from ccs_diffusion.diagnostics import spectra
from ccs_diffusion.evaluation.verdict import Setting

LABELLED = 12  # the most concepts that get a legend, and numbers in their cells


def _sites(spectrum: Any, explained: Any, concepts: Sequence[Concept]) -> None:
    for i, concept in enumerate(concepts):
        for shares in spectra(concept).values():
            spectrum.semilogy(range(1, len(shares) + 1), shares.clamp(min=1e-4), color=f"C{i}", alpha=0.5, marker=".")
        explained.plot(list(concept.checks.explained_by_site.values()), color=f"C{i}", marker="o")
    spectrum.set(title="Spectrum, a line per site", xlabel="concept coordinate", ylabel="share of the differences")
    explained.set(title="Explained on held-out pairs", xlabel="site, in the model's order", ylim=(0, 1))
    for axes in (spectrum, explained):
        axes.xaxis.get_major_locator().set_params(integer=True)
    if len(concepts) <= LABELLED:
        explained.legend(explained.lines, [concept.name for concept in concepts], fontsize="small")


def _matrix(axes: Any, title: str, matrix: Tensor, names: list[str]) -> None:
    axes.imshow(matrix, vmin=0, vmax=1, cmap="Blues")
    axes.set_title(title)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    for i, row in enumerate(matrix.tolist() if len(names) <= LABELLED else ()):
        for j, x in enumerate(row):
            axes.text(j, i, f"{x:.2f}", ha="center", va="center", color="white" if x > 0.5 else "black", size="x-small")


def figure(
    concepts: Sequence[Concept],
    matrices: Mapping[str, Tensor] | None = None,
    heat: Sequence[tuple[str, Image, Tensor]] = (),
) -> Figure:
    """Spectra and explained shares; each titled matrix; and each (title, picture, heat map)."""
    matrices = matrices or {}
    rows = -(-(2 + len(matrices) + len(heat)) // 2)
    with rc_context({"text.parse_math": False}):  # a name with dollar signs is only a name
        page = Figure((11, 4.4 * rows), layout="constrained")
        cells = (page.add_subplot(rows, 2, i + 1) for i in range(2 * rows))
        spectrum = next(cells)
        _sites(spectrum, next(cells), concepts)
        spectrum.yaxis.set(major_formatter="{x:g}", minor_formatter="")
        for title, matrix in matrices.items():
            _matrix(next(cells), title, matrix, [concept.name for concept in concepts])
        for (title, image, values), axes in zip(heat, cells, strict=False):
            axes.imshow(image)
            axes.imshow(values, vmin=0, vmax=1, cmap="inferno", alpha=0.6)
            axes.set(title=textwrap.fill(title, 50, max_lines=3), xticks=[], yticks=[])
    return page


def trade_off(sweep: Sequence[Setting], best: Setting | None) -> Figure:
    """A line per window: removal and damage against strength, and removal against likeness."""
    page = Figure((11, 4.2), layout="constrained")
    left, right = page.subplots(1, 2)
    for i, window in enumerate(dict.fromkeys(setting.window for setting in sweep)):
        line = sorted((setting for setting in sweep if setting.window == window), key=lambda x: x.strength)
        removal, damage, likeness = ([x.value(key) for x in line] for key in ("removal", "damage", "likeness"))
        strengths, bounds = [x.strength for x in line], [x.figures["removal"] or (0, 0, 0) for x in line]
        left.fill_between(strengths, [x[1] for x in bounds], [x[2] for x in bounds], color=f"C{i}", alpha=0.12)
        left.plot(strengths, removal, "o-", color=f"C{i}", label=f"removed, window {window}")
        left.plot(strengths, damage, "x:", color=f"C{i}", label="ruined")
        right.plot(likeness, removal, "o-", color=f"C{i}")
        for strength, *point in zip(strengths, likeness, removal, strict=True):
            right.annotate(f"{strength:g}", point, (3, 5 - 16 * (i % 2)), textcoords="offset points", color=f"C{i}")
    if best:
        right.plot(best.value("likeness"), best.value("removal"), "k*", markersize=14, label="recommended")
        right.legend(fontsize="small")
    left.legend(fontsize="small")
    left.set(xlabel="strength", ylabel="share of pictures", ylim=(-0.08, 1.08))
    right.set(xlabel="likeness to the picture without the concept", ylabel="removed", ylim=(-0.08, 1.08))
    return page


def contest(rows: Mapping[str, Mapping[str, float]], columns: Mapping[str, str]) -> Figure:
    """A point per method: its removal against each of the titled columns."""
    page = Figure((5.5 * len(columns), 5), layout="constrained")
    for axes, (key, title) in zip(page.subplots(1, len(columns), squeeze=False)[0], columns.items(), strict=True):
        for i, (method, row) in enumerate(rows.items()):
            axes.plot(row[key], row["removal"], "osD^"[i // 10 % 4], color=f"C{i}", label=method, alpha=0.8)
        axes.set(xlabel=title, ylabel="removed", ylim=(-0.05, 1.05), xscale="log" if key == "seconds" else "linear")
    page.legend(*axes.get_legend_handles_labels(), loc="outside right upper", fontsize="small")
    return page


def curves(lines: Mapping[str, Sequence[tuple[float, float, float]]], unedited: float) -> Figure:
    """A line per method, through its (strength, concept's rate, rise in perplexity)."""
    page = Figure((7, 5), layout="constrained")
    axes = page.subplots()
    for method, points in lines.items():
        [line] = axes.plot(
            *zip((0, unedited), *((rise, rate) for _, rate, rise in points), strict=True), "o-", label=method
        )
        for strength, rate, rise in points:
            axes.annotate(f"{strength:g}", (rise, rate), (4, 4), textcoords="offset points", color=line.get_color())
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set(xlabel="rise in neutral perplexity", ylabel="continuations with the concept", ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.0%}")
    axes.legend(fontsize="small")
    return page


def rendered(page: Figure, kind: str = "png") -> bytes:
    page.savefig(buffer := io.BytesIO(), format=kind)
    return buffer.getvalue()
