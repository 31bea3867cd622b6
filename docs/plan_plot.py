"""Draws plan.png. It needs matplotlib: PYTHONPATH=tests python docs/plan_plot.py"""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter, NullFormatter
from support.published import fit, fold_by_run, held_out_predictions, published_runs

SOURCES = {
    "openeurollm": ("OpenEuroLLM, GH200", "#0072B2", "o"),
    "jubench": ("JUBench, A100-40GB", "#009E73", "s"),
    "korthikanti": ("Korthikanti et al., A100-80GB", "#E69F00", "^"),
    "narayanan": ("Narayanan et al., A100-80GB", "#CC79A7", "v"),
    "megatron-readme": ("Megatron-LM, H100: layout partly unknown", "#D55E00", "X"),
    "nemo": ("NeMo, H100, fp8: never fitted", "#777777", "+"),
}


def main() -> None:
    runs, further = published_runs(), published_runs("further_runs")
    constants = fit(runs)
    points = list(zip(runs, held_out_predictions(runs, fold_by_run), strict=True))
    points += [(run, run.predicted(constants)) for run in further]
    figure, (times, errors) = plt.subplots(1, 2, figsize=(11, 4.8), layout="constrained")
    ends = [0.3, 400]
    times.fill_between(ends, [0.85 * end for end in ends], [1.15 * end for end in ends], color="0.9", linewidth=0)
    times.plot(ends, ends, color="0.5", linewidth=0.8)
    errors.axhspan(-15, 15, color="0.9", linewidth=0, label="within 15%")
    errors.axhline(0, color="0.5", linewidth=0.8)
    for source, (label, color, marker) in SOURCES.items():
        own = [(run, seconds) for run, seconds in points if run.source == source]
        style = {"color": color, "marker": marker, "s": 30, "zorder": 3, "alpha": 0.9}
        times.scatter([run.seconds for run, _ in own], [seconds for _, seconds in own], label=label, **style)
        misses = [100 * (seconds / run.seconds - 1) for run, seconds in own]
        errors.scatter([run.spec.ranks for run, _ in own], misses, **style)
    times.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="Measured step (s)", ylabel="Predicted step (s)")
    errors.set(xscale="log", xlabel="GPUs", ylabel="Predicted over measured (%)", xticks=[4, 16, 64, 256, 1024, 4096])
    for axis in (times.xaxis, times.yaxis, errors.xaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    errors.tick_params(which="minor", bottom=False)
    for axes in (times, errors):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9, loc="upper left")
    figure.suptitle("Each run is predicted with constants that were fitted without it")
    figure.savefig(Path(__file__).with_name("plan.png"), dpi=110)


if __name__ == "__main__":
    main()
