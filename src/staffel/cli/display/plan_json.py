"""Builds the output of `staffel plan --json`."""

import dataclasses
from typing import Any

from staffel.models.parameters import active_parameters, total_parameters, trained_parameters
from staffel.plan.estimate.memory import GIB
from staffel.plan.failures import RunForecast
from staffel.plan.forecast import Plan
from staffel.plan.plan_report import PlanOptions, PlanReport, smallest_that_fits
from staffel.plan.search.layouts import layout_overrides, overrides_between
from staffel.plan.search.ranking import Candidate


def content(reports: list[PlanReport], refusals: dict[str, str], options: PlanOptions) -> dict[str, Any]:
    """Return the first GPU's figures. A comparison adds those of every GPU."""
    figures = [_figures(report, options) for report in reports]
    if len(reports) + len(refusals) == 1:
        return figures[0]
    return {**figures[0], "gpus": figures, "refused": refusals, "smallest_that_fits": smallest_that_fits(reports)}


def _figures(report: PlanReport, options: PlanOptions) -> dict[str, Any]:
    plan = report.plan
    found = {
        "parameters": total_parameters(plan.spec),
        "active_parameters": active_parameters(plan.spec),
        "trained_parameters": trained_parameters(plan.spec),
        "gpu": plan.machine.gpu.name,
        "ranks": plan.spec.ranks,
        "memory_gib": [stage.gib for stage in plan.stages],
        "memory_parts_gib": [{name: size / GIB for name, size in vars(stage).items()} for stage in plan.stages],
        "needed_gib": plan.needed_gib,
        "available_gib": plan.machine.gpu.memory_gib,
        "fits": plan.fits,
        "step_seconds": plan.step.seconds,
        "step_seconds_range": list(plan.step_seconds_range),
        "step_parts_seconds": dataclasses.asdict(plan.step),
        **{name: getattr(plan, name) for name in ("mfu", "tokens_per_second", "days", "gpu_hours", "energy_kwh")},
        "days_range": list(plan.range_of(plan.days)),
        "gpu_hours_range": list(plan.range_of(plan.gpu_hours)),
        "usd": plan.gpu_hours * plan.usd_per_gpu_hour,
        "expected": _outlook(plan, report.expected),
        "best": _outlook(plan, report.best),
        "saves": dataclasses.asdict(report.space),
        "remedies": [dataclasses.asdict(remedy) for remedy in report.remedies],
        "least": _sized(report, report.least),
        "methods": [dataclasses.asdict(method) for method in report.methods],
        "warnings": report.warnings,
    }
    found |= {"deadline": _sized(report, report.in_time)} if options.deadline_days else {}
    return found | ({"layouts": [_layout(plan, layout) for layout in report.layouts]} if options.search else {})


def _outlook(plan: Plan, outlook: RunForecast) -> dict[str, Any]:
    return {**dataclasses.asdict(outlook), "usd": outlook.gpu_hours * plan.usd_per_gpu_hour}


def _sized(report: PlanReport, other: Plan | None) -> dict[str, Any] | None:
    if other is None:
        return None
    overrides = overrides_between(report.given, other.spec)
    size = {"nodes": other.spec.job.nodes, "ranks": other.spec.ranks, "overrides": overrides}
    return {**size, "step_seconds": other.step.seconds, "expected": _outlook(other, other.expected(report.delays))}


def _layout(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    speed = plan.step.seconds / candidate.step_seconds
    return {
        "overrides": layout_overrides(candidate.spec),
        "step_seconds": candidate.step_seconds,
        "mfu": plan.mfu * speed,
        "gpu_hours": plan.gpu_hours / speed,
        "needed_gib": candidate.needed_gib,
    }
