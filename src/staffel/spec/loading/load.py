"""From files and overrides to one resolved spec. Later wins: defaults, site, settings, origin, spec, command line."""

import dataclasses
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from staffel.bundled import CONFIGS
from staffel.errors import NoAnswerError
from staffel.spec.findings import Findings, ancestry, shown
from staffel.spec.loading import detect, layers, scontrol
from staffel.spec.loading.derive import fill_derived
from staffel.spec.loading.merge import merge
from staffel.spec.loading.reader import Assignment, read_override
from staffel.spec.loading.variables import resolve_alone, verbatim, verbatim_within
from staffel.spec.schema.keys import derived_keys, keys_of, leaves
from staffel.spec.schema.trainer import Spec

# What a spec says about these means nothing at another site.
_TIED_TO_SITE = [
    "site",
    "container",
    *(f"job.{name}" for name in ("account", "partition", "qos", "reservation", "exclude", "ranks_per_node", "python")),
]


@dataclass(frozen=True)
class Origins:
    """Which keys the spec or the command line set, and which the site or the personal settings did."""

    chosen: list[str]
    from_site: list[str]


# From a first reading of a spec, and the place of its `init_from`, to the keys that it inherits from there.
Heritage = Callable[[Spec, str, Findings], list[Assignment]]


def load_spec(
    path: Path | None, overrides: Sequence[str], findings: Findings, heritage: Heritage | None = None
) -> tuple[Spec, Origins]:
    """Read a spec file. Faults go to `findings`; only a file that cannot be read at all raises."""
    findings.default_place = shown(path) if path else findings.default_place
    given = (layers.spec_layers(path, findings) if path else []) + _read_overrides(overrides, findings)
    name = [Assignment(("name",), verbatim(path.stem), findings.default_place)] if path else []
    if heritage and (origin := layers.last_assignment(given, "init_from.path")) and origin.value:
        draft, _ = _resolve(name, _site(given, Findings()), given, Findings())
        # An origin says where exactly it lies, and which step is meant.
        settled, inherited = _split(heritage(draft, origin.place, findings), ["init_from"])
        findings.refuse_if_errors()
        named, theirs = (layers.last_value(each, "site.profile") for each in (given, inherited))
        given = [*(_split(inherited, _TIED_TO_SITE)[1] if named and named != theirs else inherited), *given, *settled]
    return _resolve(name, _site(given, findings), given, findings)


def stored_layer(stored: Spec, keys: Iterable[str], place: str) -> list[Assignment]:
    """These keys of a run's spec, as if they were written in a file."""
    everything = [Assignment(path, verbatim_within(value), place) for path, value in leaves(dataclasses.asdict(stored))]
    return _split(everything, keys)[0]


def load_site(name: str | None, overrides: Sequence[str], findings: Findings) -> Spec:
    """A site with this person's settings, as any spec would meet it."""
    named = [f"site.profile={name}"] if name else []
    return load_spec(CONFIGS / "tiny.yaml", [*named, *overrides], findings)[0]


def amend_spec(stored: Spec, origins: Origins, overrides: Sequence[str], findings: Findings) -> tuple[Spec, Origins]:
    """Apply overrides to a run's stored spec. Its text is not interpolated again, but what was derived is."""
    chosen, kept = _split(stored_layer(stored, keys_of(Spec), findings.default_place), origins.chosen)
    site, kept = _split(kept, [*origins.from_site, "site"])
    _, kept = _split(kept, derived_keys(Spec))
    given = _read_overrides(overrides, findings)
    if layers.last_value(given, "site.profile"):
        site = _site(given, findings)
        if layers.last_value(site, "site.name") != stored.site.name:
            _, chosen = _split(chosen, _TIED_TO_SITE)
    return _resolve(kept, site, [*chosen, *given], findings)


def _resolve(
    base: list[Assignment], site: list[Assignment], chosen: list[Assignment], findings: Findings
) -> tuple[Spec, Origins]:
    spec = merge([*base, *site, *chosen], findings)
    fill_derived(spec, findings)
    # Setting one of the derived keys to null hands it back.
    handed_back = {key for key in derived_keys(Spec) if layers.last_value(chosen, key) is None}
    return spec, Origins(sorted({each.key for each in chosen} - handed_back), sorted({each.key for each in site}))


def _read_overrides(overrides: Sequence[str], findings: Findings) -> list[Assignment]:
    return [each for text in overrides for each in read_override(text, findings)]


def _site(given: list[Assignment], findings: Findings) -> list[Assignment]:
    named = layers.last_assignment(given, "site.profile")
    if not (named and named.value):
        detected = layers.detected_site(findings)
        named = (
            (Assignment(("site", "profile"), detected, "detected") if detected else None)
            or layers.personal_site(findings)
            or _unknown_cluster(findings)
            or layers.last_assignment(given, "fallback_site")
        )
    if not (named and named.value):
        named = Assignment(("site", "profile"), "local", findings.default_place)
        if shutil.which("sbatch") and detect.cluster_name():
            findings.warn(
                (),
                "No site profile matches this Slurm cluster, and its controller does not answer, "
                "so the run stays on this machine.",
            )
    profile = resolve_alone(named.value)
    return [
        Assignment(("site", "profile"), verbatim(profile), named.place),
        *layers.site_layers(profile, named.place, given, findings),
    ]


def _unknown_cluster(findings: Findings) -> Assignment | None:
    """A login node is no place to train."""
    with suppress(NoAnswerError):
        if shutil.which("sbatch") and detect.cluster_name() and scontrol.queues():
            advice = "`staffel site detect` writes one. To train on this machine, set site=local."
            findings.warn((), f"No site profile matches this Slurm cluster, so the generic one is used. {advice}")
            return Assignment(("site", "profile"), layers.GENERIC, "detected")
    return None


def _split(assignments: list[Assignment], keys: Iterable[str]) -> tuple[list[Assignment], list[Assignment]]:
    """Those at, above or below one of `keys`, and the others."""
    named = set(keys)
    above = {each for key in named for each in ancestry(key)}

    def touches(each: Assignment) -> bool:
        return each.key in above or not named.isdisjoint(ancestry(each.key))

    return [each for each in assignments if touches(each)], [each for each in assignments if not touches(each)]
