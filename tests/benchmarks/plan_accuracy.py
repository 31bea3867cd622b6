"""The plan's step times against published ones, and the constants for gpus.yaml: python -m benchmarks.plan_accuracy"""

import dataclasses

import numpy as np
from support.published import errors, fit, fold_by_run, fold_by_source, held_out_predictions, published_runs

from staffel.plan.search.layouts import overrides_between
from staffel.plan.search.ranking import search


def show(title, found):
    median, ninth = np.quantile(found, [0.5, 0.9])
    within = f"{(found <= 0.15).sum()} of {len(found)} within 15%"
    print(f"{title:42} median {median:6.1%}  90th percentile {ninth:6.1%}  worst {found.max():6.1%}  {within}")


def at_its_fastest(run):
    """With the micro-batch and the interleaving that the plan would choose. This explains a miss, and mends none."""
    free = ("train.micro_batch", "parallel.virtual_pipeline")
    found = search(run.spec, run.machine)
    return next(
        each.step_seconds for each in found if all(it.startswith(free) for it in overrides_between(run.spec, each.spec))
    )


def main():
    runs, further = published_runs(), published_runs("further_runs")
    constants = fit(runs)
    print(*(f"{name}: {value:.3g}" for name, value in dataclasses.asdict(constants).items()), sep="\n")
    by_run, by_source = (errors(runs, held_out_predictions(runs, fold)) for fold in (fold_by_run, fold_by_source))
    show("each run left out", by_run)
    show("  those whose whole layout is published", by_run[[run.is_complete for run in runs]])
    show("each source left out", by_source)
    for source in dict.fromkeys(run.source for run in runs):
        show(f"  {source}", by_source[[run.source == source for run in runs]])
    guessed = [run for run in runs if not run.is_complete]
    show("with the unpublished at its fastest", errors(guessed, map(at_its_fastest, guessed)))
    show("further runs", errors(further, [run.predicted(constants) for run in further]))


if __name__ == "__main__":
    main()
