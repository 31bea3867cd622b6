"""Plots a bench: curves over the ranks where its jobs differ in size, and otherwise a bar for each variant."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, Formatter, LogLocator, MaxNLocator, PercentFormatter, StrMethodFormatter

from staffel.experiments.bench_results import Bench, Variant

_MEASURED_COLOUR, _PLAN_COLOUR = "#6aa5d2", "#222222"
_LABEL_COLUMNS = 48
_TITLES = {
    "tokens_per_second": "Tokens a second",
    "scaling_efficiency": "Scaling efficiency",
    "mfu": "MFU",
    "memory_gib": "Peak memory of a rank, GiB",
    "joules_per_token": "GPU energy, joules a token",
}


def save_plot(bench: Bench, path: Path) -> None:
    """Write the plot, with a panel for each metric that some variant has measured."""
    metrics = [name for name in _TITLES if any(getattr(row.measured, name) is not None for row in bench.variants)]
    is_scaling = "scaling_efficiency" in metrics
    figure = _curves(bench, metrics) if is_scaling else _bars(bench.variants, metrics)
    kind = f", {'weak' if bench.is_weak else 'strong'} scaling" if is_scaling else ""
    figure.suptitle(f"{bench.name} on {'GPUs' if bench.on_gpus else 'CPUs'}{kind}", fontweight="bold", parse_math=False)
    for axes, metric in zip(figure.axes, metrics, strict=True):
        axes.set_title(_TITLES[metric], fontsize=10, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    figure.savefig(path, dpi=130)


def _bars(variants: Sequence[Variant], metrics: Sequence[str]) -> Figure:
    labels = [textwrap.fill(f"#{variant.number} {variant.label}", _LABEL_COLUMNS) for variant in variants]
    row_inches = 0.25 + 0.16 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((3.5 + 3 * len(metrics), 1.5 + row_inches * len(variants)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0], metrics, strict=True):
        for y, variant in enumerate(variants):
            if (measured := getattr(variant.measured, metric)) is not None:
                axes.barh(y, measured, 0.6, color=_MEASURED_COLOUR)
            elif not variant.measured.tokens_per_second:
                axes.annotate(variant.state, (0, y), (4, 0), textcoords="offset points", va="center", color="firebrick")
            if (predicted := getattr(variant.predicted, metric)) is not None:
                axes.plot(predicted, y, "D", markersize=5, color=_PLAN_COLOUR)
        axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
        axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=_formatter(metric))
        axes.tick_params(left=False)
        axes.grid(axis="x", alpha=0.3)
    figure.axes[0].set_yticks(range(len(variants)), labels, fontsize=9, parse_math=False)
    figure.axes[0].set_ylim(len(variants) - 0.5, -0.5)
    legend = [
        Line2D([], [], color=_MEASURED_COLOUR, linewidth=8, label="measured"),
        Line2D([], [], color=_PLAN_COLOUR, marker="D", markersize=5, linestyle="", label="plan"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _curves(bench: Bench, metrics: Sequence[str]) -> Figure:
    families: dict[str, list[Variant]] = {}
    for variant in sorted((variant for variant in bench.variants if variant.ranks), key=lambda variant: variant.ranks):
        families.setdefault(variant.family, []).append(variant)
    sizes = sorted({variant.ranks for variant in bench.variants} - {0})
    figure = Figure((1 + 3 * len(metrics), 3.6 + 0.1 * len(families)), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for index, family in enumerate(families.values()):
            # matplotlib leaves a gap for None.
            ranks, colour = [variant.ranks for variant in family], f"C{index}"
            axes.plot(ranks, [getattr(variant.measured, metric) for variant in family], "o-", color=colour)
            axes.plot(ranks, [getattr(variant.predicted, metric) for variant in family], "--", color=colour, lw=1)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_xlabel("GPUs" if bench.on_gpus else "ranks")
        if metric == "tokens_per_second":
            # Perfect scaling is then a straight line.
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            axes.set_ylim(0, axes.dataLim.ymax * 1.1)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(_formatter(metric))
        axes.grid(alpha=0.3)
    legend = [Line2D([], [], color=f"C{n}", marker="o", label=name or "measured") for n, name in enumerate(families)]
    legend.append(Line2D([], [], color=_PLAN_COLOUR, linestyle="--", linewidth=1, label="plan"))
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _formatter(metric: str) -> Formatter:
    if metric in ("mfu", "scaling_efficiency"):
        return PercentFormatter(1, 0)
    return EngFormatter(sep="") if metric == "tokens_per_second" else StrMethodFormatter("{x:g}")
