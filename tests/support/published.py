"""Reads published step times as specs, and fits the plan's constants to them."""

import csv
import dataclasses
from dataclasses import dataclass

import numpy as np

from staffel.plan.estimate.hardware import FittedConstants, Machine, find_machine
from staffel.plan.estimate.step_time import step_time, tied_exchange
from staffel.spec.schema.launch import Job
from staffel.spec.schema.site import Node, Site
from staffel.spec.schema.trainer import Model, Parallel, Spec, Train
from support import ROOT

# Where each fit starts, and what it is drawn back to where the runs say little. None was taken from a fit.
PRIOR = FittedConstants(
    matmul=0.9,
    fp8=0.85,
    shared_power=0.9,
    ramp=500,
    memory=0.7,
    score_bytes=20,
    link=0.7,
    network=0.7,
    start_seconds=2e-4,
    jitter=0.01,
)
# A constant that is e times its prior weighs as much as a run that is missed by this share.
_PULL = 0.05
# Errors beyond this count in proportion, not squared. Two campaigns on one machine differ by as much.
_NOISE = 0.05


@dataclass(frozen=True)
class PublishedRun:
    source: str
    spec: Spec
    machine: Machine
    seconds: float
    is_complete: bool  # Whether its source gives the whole layout.

    def predicted(self, constants):
        """Return the step's seconds. These runs summed a tied embedding's whole gradient, and Staffel sums a slice."""
        spec, machine = self.spec, dataclasses.replace(self.machine, fitted=constants)
        whole, own = (tied_exchange(spec, machine, slices) for slices in (1, spec.optimizer_shards))
        return step_time(spec, machine).seconds + whole - own


def published_runs(name="published_runs"):
    lines = (ROOT / f"tests/plan/{name}.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return [_run(row) for row in rows]


def _run(row):
    spec, is_complete = _spec(row), "not published" not in row["note"]
    return PublishedRun(row["source"], spec, find_machine(spec), float(row["step_seconds"]), is_complete)


def _spec(row):
    def numbers(*names):
        return {name: int(row[name]) for name in names}

    sizes = numbers("layers", "hidden", "ffn", "heads", "query_groups", "head_dim", "vocab", "seq")
    layout, gpus = numbers("tensor", "pipeline", "virtual_pipeline"), int(row["gpus_per_node"])
    layout["context"] = int(row.get("context", 1))
    return Spec(
        site=Site(node=Node(gpus=gpus, gpu_model=row["gpu"])),
        model=Model(**sizes, activation=row["activation"], tied=row["tied"] == "true"),
        parallel=Parallel(
            **layout, split="even", sequence=row["sequence_parallel"] == "true", recompute=row["recompute"]
        ),
        train=Train(**numbers("global_batch", "micro_batch"), steps=1, precision=row["precision"], chunked_loss=False),
        job=Job(nodes=int(row["gpus"]) // gpus, ranks_per_node=gpus),
        megatron={} if row["flash"] == "true" else {"attention_backend": "unfused"},
    )


def fit(runs):
    """Fit the constants by Gauss-Newton on the logarithms of constants and times, with Huber's weights."""
    runs = [run for run in runs if run.is_complete]
    prior = np.array(dataclasses.astuple(PRIOR))
    unit, shift = np.eye(len(prior)), np.zeros(len(prior))

    def misses(shift):
        constants = FittedConstants(*(prior * np.exp(shift)).tolist())
        return np.log([run.predicted(constants) / run.seconds for run in runs])

    for _ in range(30):
        now = misses(shift)
        slopes = np.array([misses(shift + 1e-3 * axis) - now for axis in unit]).T / 1e-3
        weighted = slopes.T * (_NOISE / np.maximum(_NOISE, np.abs(now)))
        move = np.linalg.solve(weighted @ slopes + _PULL**2 * unit, weighted @ now + _PULL**2 * shift)
        shift -= move
        if np.abs(move).max() < 2e-3:
            break
    return FittedConstants(*(prior * np.exp(shift)).tolist())


def held_out_predictions(runs, fold_of):
    """Return each run's predicted seconds, from constants that were fitted without its fold."""
    folds = [fold_of(index, run) for index, run in enumerate(runs)]
    fits = {fold: fit([run for run, own in zip(runs, folds, strict=True) if own != fold]) for fold in set(folds)}
    return [run.predicted(fits[fold]) for run, fold in zip(runs, folds, strict=True)]


def fold_by_run(index, _run):
    return index


def fold_by_source(_index, run):
    return run.source


def errors(runs, predictions):
    return np.abs([predicted / run.seconds - 1 for run, predicted in zip(runs, predictions, strict=True)])
