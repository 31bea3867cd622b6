"""What the report says of a run in words and figures. Everything here is plain text, which the template escapes."""

import itertools
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from staffel.report.html.content import Story, is_failure
from staffel.report.html.wording import CAUSES, amount, clock, count, duration, event_text, event_title, percent
from staffel.spec.notation import format_count, format_indices
from staffel.spec.schema.keys import leaves

_NONE = "\N{EN DASH}"


@dataclass
class Node:
    name: str = ""
    slowdown: float = 0.0
    ranks: set[int] = field(default_factory=set)
    causes: Counter[str] = field(default_factory=Counter)
    exclusion: str = ""

    @property
    def slowness(self) -> str:
        ranks = f" (rank {format_indices(self.ranks)})" if self.ranks else ""
        return f"{self.slowdown:.2f} times as slow as its peers{ranks}" if self.slowdown else ""

    @property
    def failures(self) -> str:
        return ", ".join(cause if times == 1 else f"{cause} ({times})" for cause, times in self.causes.items())


def headline(story: Story) -> dict[str, tuple[str, str]]:
    """Each figure by its title, with a note."""
    digest, ledger, spec, curves = story.digest, story.ledger, story.spec, story.digest.curves
    loss, validation = curves["loss"].last, curves["validation_loss"].last
    speed, mfu = (_median(story, name) for name in ("tokens_per_second", "mfu"))
    jobs, attempts = len(story.chronicle.jobs), len(story.chronicle.attempts)
    energy = f"{amount(digest.joules / 3.6e6)} kWh" if digest.joules else ""
    share = percent(ledger.gpu_share("training")) if ledger.total_gpu_hours else _NONE
    return {
        "Step": (f"{story.step:,}", f"of {spec.train.steps:,}"),
        "Tokens": (format_count(digest.tokens), f"{format_count(speed)} a second" if speed else ""),
        "Loss": (
            _NONE if loss is None else f"{loss:.4f}",
            "" if validation is None else f"validation {validation:.4f}",
        ),
        **({"MFU": (percent(mfu), "median")} if mfu else {}),
        "Wall time": (duration(ledger.wall_seconds), f"{count(jobs, 'job')}, {count(attempts, 'attempt')}"),
        hours_title(story): (amount(ledger.total_gpu_hours), energy),
        "Spent training": (share, f"of the {unit(story)} hours"),
        "Failures": (f"{len(story.failures):,}", count(_repeated(story), "step") + " lost"),
    }


def unit(story: Story) -> str:
    return "GPU" if story.spec.on_gpus else "rank"


def hours_title(story: Story) -> str:
    return "GPU hours" if story.spec.on_gpus else "Rank hours"


def time_rows(story: Story) -> Iterator[dict[str, Any]]:
    ledger = story.ledger
    for name, cause in CAUSES.items():
        seconds, hours = ledger.seconds[name], ledger.gpu_hours[name]
        if seconds or hours or name in ("training", "unexplained"):
            yield {
                "name": name,
                "cause": cause,
                "share": max(0.0, ledger.share(name)),
                "gpu_share": max(0.0, ledger.gpu_share(name)),
                "time": (duration(seconds), percent(ledger.share(name))) if name != "idle_spares" else (),
                "hours": (amount(hours, ledger.total_gpu_hours), percent(ledger.gpu_share(name))) if hours else (),
            }


def node_rows(story: Story) -> list[Node]:
    """Those that were slow, began a failure or were excluded. The worst come first."""
    nodes: dict[str, Node] = defaultdict(Node)
    for event in story.named("slow"):
        for node in (nodes[host] for host in event["hosts"]):
            node.slowdown = max(node.slowdown, event["slowdown"])
            node.ranks.update(event["ranks"] if len(event["hosts"]) == 1 else ())
    for event in story.failures:
        for host in event.get("culprits", ()):
            nodes[host].causes[event_title(event)] += 1
    for event in story.named("excluded"):
        for host in event["hosts"]:
            nodes[host].exclusion = story.censor.text(event["reason"])
    for name, node in nodes.items():
        node.name = name
    return sorted(nodes.values(), key=lambda node: (-node.slowdown, -node.causes.total(), node.name))


def event_rows(story: Story, most: int) -> list[dict[str, Any]]:
    """The newest first."""
    return [
        {
            "time": clock(event["time"]),
            "title": event_title(event),
            "is_failure": is_failure(event),
            "step": f"{event['step']:,}" if isinstance(event.get("step"), int) else "",
            "text": event_text(event, story.censor),
        }
        for event in story.notable[::-1][:most]
    ]


def submission_rows(story: Story) -> Iterator[dict[str, Any]]:
    withdrawn = {event.get("submission") for event in story.named("fell_back")}
    for event in story.named("submitted"):
        source = story.sources.get(event.get("submission", 0), {})
        back = [f"Goes back to step {event['from_step']:,}"] if event.get("from_step") else []
        yield {
            "number": event.get("submission"),
            "is_withdrawn": event.get("submission") in withdrawn,
            "time": clock(event["time"]),
            "user": event.get("user") or "",
            "version": source.get("version") or "unknown",
            "commit": source.get("commit") or "",
            "is_modified": source.get("is_modified"),
            "changes": [*back, *map(story.censor.change, event.get("changes") or ())],
        }


def software_rows(story: Story) -> Iterator[dict[str, str]]:
    """One for each stretch of attempts with the same image and packages."""
    images = {event.get("attempt"): event for event in story.named("image")}

    def software(event: dict[str, Any]) -> tuple[str, str]:
        image = images.get(event.get("attempt"), {})
        packages = ", ".join(f"{name} {version}" for name, version in event["versions"].items())
        return f"{image['path']} ({image.get('fingerprint')})" if image.get("path") else "none", packages

    for (image, packages), events in itertools.groupby(story.named("versions"), software):
        numbers = [event["attempt"] for event in events]
        attempts = format_indices(range(min(numbers), max(numbers) + 1))
        yield {"attempts": attempts, "image": story.censor.text(image), "packages": packages}


def spec_values(story: Story) -> dict[str, str]:
    """By dotted key, without those that are unset."""
    values = {".".join(path): value for path, value in leaves(story.stored)}
    return {key: story.censor.value(key, _shown(value)) for key, value in values.items() if value not in (None, [])}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return (", " if all(isinstance(each, int | float) for each in value) else "\n").join(map(_shown, value))
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_shown(each)}" for name, each in value.items() if each is not None)
    return value if isinstance(value, str) else json.dumps(value)


def _median(story: Story, name: str) -> float | None:
    values = story.digest.curves[name].means[:, 2].tolist()
    return statistics.median(values) if values else None


def _repeated(story: Story) -> int:
    return sum(steps.repeated for steps in story.digest.attempts.values())
