"""Draws a bench: curves over the ranks where its jobs differ in size, and otherwise a bar for each variant."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, Formatter, LogLocator, MaxNLocator, PercentFormatter, StrMethodFormatter

from staffel.experiments.bench_results import Listing, Row

_MEASURED, _PREDICTED = "#6aa5d2", "#222222"
_LABEL_COLUMNS = 48


@dataclass(frozen=True)
class _Panel:
    field: str
    title: str

    def formatter(self) -> Formatter:
        if self.field in ("mfu", "scaling_efficiency"):
            return PercentFormatter(1, 0)
        return EngFormatter(sep="") if self.field == "tokens_per_second" else StrMethodFormatter("{x:g}")


_PANELS = (
    _Panel("tokens_per_second", "Tokens a second"),
    _Panel("scaling_efficiency", "Scaling efficiency"),
    _Panel("mfu", "MFU"),
    _Panel("memory_gib", "Peak memory of a rank, GiB"),
    _Panel("joules_per_token", "GPU energy, joules a token"),
)


def draw(listing: Listing, rows: Sequence[Row], path: Path) -> None:
    """A figure that no variant measured gets no panel."""
    panels = [panel for panel in _PANELS if any(getattr(row.measured, panel.field) is not None for row in rows)]
    is_scaling = _PANELS[1] in panels
    figure = _curves(listing, rows, panels) if is_scaling else _bars(rows, panels)
    kind = f", {'weak' if listing.is_weak else 'strong'} scaling" if is_scaling else ""
    title = f"{listing.name} on {'GPUs' if listing.on_gpus else 'CPUs'}{kind}"
    figure.suptitle(title, fontweight="bold", parse_math=False)
    for axes, panel in zip(figure.axes, panels, strict=True):
        axes.set_title(panel.title, fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    figure.savefig(path, dpi=130)


def _bars(rows: Sequence[Row], panels: Sequence[_Panel]) -> Figure:
    labels = [textwrap.fill(f"#{row.variant.number} {row.variant.label}", _LABEL_COLUMNS) for row in rows]
    row_inches = 0.25 + 0.16 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((3.5 + 3 * len(panels), 1.5 + row_inches * len(rows)), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        for place, row in enumerate(rows):
            _bar(axes, place, row, panel)
        axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
        axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=panel.formatter())
        axes.tick_params(left=False)
        axes.grid(axis="x", alpha=0.3)
    figure.axes[0].set_yticks(range(len(rows)), labels, fontsize=9, parse_math=False)
    figure.axes[0].set_ylim(len(rows) - 0.5, -0.5)
    keys = [
        Line2D([], [], color=_MEASURED, linewidth=8, label="measured"),
        Line2D([], [], color=_PREDICTED, marker="D", markersize=5, linestyle="", label="plan"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _bar(axes: Axes, place: int, row: Row, panel: _Panel) -> None:
    if (measured := getattr(row.measured, panel.field)) is not None:
        axes.barh(place, measured, 0.6, color=_MEASURED)
    elif not row.measured.tokens_per_second:
        axes.annotate(row.state, (0, place), (4, 0), textcoords="offset points", va="center", color="firebrick")
    if (predicted := getattr(row.predicted, panel.field)) is not None:
        axes.plot(predicted, place, "D", markersize=5, color=_PREDICTED)


def _curves(listing: Listing, rows: Sequence[Row], panels: Sequence[_Panel]) -> Figure:
    sized = sorted((row for row in rows if row.variant.ranks), key=lambda row: row.variant.ranks)
    families = list(dict.fromkeys(row.variant.family for row in sized))
    sizes = sorted({row.variant.ranks for row in sized})
    figure = Figure((1 + 3 * len(panels), 3.6 + 0.1 * len(families)), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for index, family in enumerate(families):
            _curve(axes, [row for row in sized if row.variant.family == family], panel, f"C{index}")
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_xlabel("GPUs" if listing.on_gpus else "ranks")
        if panel.field == "tokens_per_second":
            # Perfect scaling is then a straight line.
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            axes.set_ylim(0, axes.dataLim.ymax * 1.1)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(panel.formatter())
        axes.grid(alpha=0.3)
    keys = [Line2D([], [], color=f"C{at}", marker="o", label=name or "measured") for at, name in enumerate(families)]
    keys.append(Line2D([], [], color=_PREDICTED, linestyle="--", linewidth=1, label="plan"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _curve(axes: Axes, rows: Sequence[Row], panel: _Panel, colour: str) -> None:
    """matplotlib leaves a gap for None."""
    ranks = [row.variant.ranks for row in rows]
    axes.plot(ranks, [getattr(row.measured, panel.field) for row in rows], "o-", color=colour)
    axes.plot(ranks, [getattr(row.predicted, panel.field) for row in rows], "--", color=colour, linewidth=1)
