"""What `staffel bench` prints: its cost beforehand, and its table afterwards."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from staffel.experiments.bench_results import Listing, Row, Variant
from staffel.experiments.bench_runs import Draft
from staffel.plan.calibration import WARM_UP_STEPS
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "memory_gib": ("GiB", "{:.2f}".format),
    "joules_per_token": ("J/token", "{:.3g}".format),
    "scaling_efficiency": ("scaling", "{:.0%}".format),
}


def offer(draft: Draft) -> Iterator[str]:
    specs = {number: proposal.spec for number, proposal in draft.proposals.items()}
    cells = [["#", "ranks", "batch", "plan's step", "time limit", "variant"]]
    for variant in draft.listing.variants:
        spec, seconds = specs.get(variant.number), variant.predicted.step_seconds
        limit = "refused" if not spec else str(spec.job.time) if spec.on_slurm else "-"
        cells.append([*_size(variant), f"{seconds:.3g} s" if seconds else "-", limit, variant.label])
    yield from _aligned(cells)
    first = next(iter(specs.values()))
    how = "queued together" if first.on_slurm else "one after another on this machine"
    yield f"\n{len(specs)} of {len(cells) - 1} variants can run, {first.train.steps} steps each, {how}."
    if first.on_slurm:
        hours = cost(draft)
        by_plan = "" if hours["planned_hours"] is None else f"{hours['planned_hours']:,.3g} in the plan's steps, and "
        yield f"Cost in {hours['unit']} hours: {by_plan}{hours['most_hours']:,.4g} if every job uses up its time limit."


def cost(draft: Draft) -> dict[str, Any]:
    specs = [proposal.spec for proposal in draft.proposals.values()]
    steps = [each.predicted.step_seconds or 0 for each in draft.listing.variants if each.number in draft.proposals]
    planned = sum(_paid(spec) * spec.train.steps * seconds for spec, seconds in zip(specs, steps, strict=True))
    most = sum(_paid(spec) * parse_seconds(str(spec.job.time)) for spec in specs)
    unit = "GPU" if draft.listing.on_gpus else "node"
    return {"unit": unit, "planned_hours": planned / 3600 if all(steps) else None, "most_hours": most / 3600}


def refusals(listing: Listing) -> Iterator[str]:
    return (_note(each, "refused", each.refusal) for each in listing.variants if each.refusal)


def table(listing: Listing, rows: Sequence[Row]) -> Iterator[str]:
    """A figure that no variant has gets no column."""
    shown = [
        name for name in _COLUMNS if any(getattr(row.measured, name) or getattr(row.predicted, name) for row in rows)
    ]
    cells = [["#", "ranks", "batch", *(text for name in shown for text in (_COLUMNS[name][0], "plan")), "variant"]]
    for row in rows:
        figures = [_cell(name, getattr(each, name)) for name in shown for each in (row.measured, row.predicted)]
        state = "" if row.state == "finished" else f"  ({row.state})"
        cells.append([*_size(row.variant), *figures, row.variant.label + state])
    yield from _aligned(cells)
    yield ""
    yield from (_note(row.variant, row.state, row.detail) for row in rows if row.detail)
    yield f"Speeds are medians of the steps after the first {WARM_UP_STEPS}."
    if not listing.on_gpus:
        yield "On CPUs, memory is a rank's resident set, and the plan is a guess until `staffel plan --calibrate`."


def row_json(row: Row) -> dict[str, Any]:
    facts = dataclasses.asdict(row)
    variant = facts.pop("variant")
    return {name: variant[name] for name in ("number", "settings", "ranks", "global_batch")} | facts


def _paid(spec: Spec) -> int:
    node = spec.site.node
    return spec.job.nodes * (1 if not spec.on_gpus else node.gpus if node.exclusive else spec.job.ranks_per_node)


def _size(variant: Variant) -> list[str]:
    return [str(number or "-") for number in (variant.number, variant.ranks, variant.global_batch)]


def _cell(name: str, value: float | None) -> str:
    return "-" if value is None else _COLUMNS[name][1](value)


def _note(variant: Variant, state: str, detail: str | None) -> str:
    return f"#{variant.number} {state}: {detail}".replace("\n", "\n    ")


def _aligned(cells: list[list[str]]) -> Iterator[str]:
    """Figures to the right, and the last column as long as it is."""
    widths = [max(len(line[column]) for line in cells) for column in range(len(cells[0]) - 1)]
    return ("  ".join([*map(str.rjust, line, widths), line[-1]]) for line in cells)
