"""Finds the files that make up a spec: what it extends, its site's profile, and the personal settings."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from staffel.bundled import CONFIGS
from staffel.errors import InputError, NoAnswerError
from staffel.spec.findings import Findings, either, nearest, shown
from staffel.spec.loading import detect, scontrol
from staffel.spec.loading.reader import Assignment, Document
from staffel.spec.loading.spec_text import culprit
from staffel.spec.loading.variables import resolve_alone, verbatim
from staffel.spec.loading.yaml_nodes import MOST_NODES
from staffel.spec.schema.site import Detect, Site
from staffel.spec.schema.trainer import Spec

SITES = CONFIGS / "sites"
GENERIC = "generic"
_MOST_FILES = 64
_SUFFIXES = (".yaml", ".yml")


def find_spec(name: str) -> Path | None:
    """A path, or a bundled spec's name: `tiny`, or `configs/tiny.yaml` where no such file is at hand."""
    found = _first_file(name, Path()) or _first_file(name.removeprefix("configs/"), CONFIGS)
    if not found and os.path.exists(name) and not os.path.isdir(name):  # noqa: PTH110, PTH112
        raise InputError(f"{name} is a pipe or a device. Save the spec in a plain file.")
    return found


def bundled_names(directory: Path) -> list[str]:
    """Not the hidden files that editors and macOS leave beside them."""
    return sorted({path.stem for path in directory.glob("[!.]*") if path.suffix in _SUFFIXES and path.is_file()})


def bundled_specs() -> list[str]:
    """Tables of facts lie beside them."""
    return sorted(path.stem for path in CONFIGS.glob("[!.]*.yaml") if b"\ntrain:" in path.read_bytes())


def settings_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "staffel" / "config.yaml"


def own_sites() -> Path:
    """This person's profiles. They are detected, and found by name, before the bundled ones."""
    return settings_path().with_name("sites")


def site_names() -> list[str]:
    return list(dict.fromkeys([*bundled_names(own_sites()), *bundled_names(SITES)]))


def spec_layers(path: Path, findings: Findings) -> list[Assignment]:
    return [each for document in _lineage(path, CONFIGS, findings) for each in _spec_keys(document, document.root)]


def site_layers(profile: str, chosen_at: str, given: list[Assignment], findings: Findings) -> list[Assignment]:
    """A site's facts, its defaults for specs, and this person's settings for it. `given` is what follows them."""
    path = _first_file(profile, Path()) or _named_site(profile)
    if path is None:
        advice = f"Use {either([*site_names(), 'a path'])}.{culprit(profile)}"
        findings.error_at(chosen_at, f"there is no site {profile}. {advice}")
        raise InputError("\n".join(findings.errors))
    # A fact that is missing is the profile's fault.
    findings.locate("site", shown(path))
    found = [Assignment(("site", "name"), verbatim(path.stem), chosen_at)]
    for document in _lineage(path, SITES, findings):
        defaults = document.take("defaults")
        found += document.assignments(document.root, Site, ("site",)) + _spec_keys(document, defaults)
    if last_value(found, "site.scheduler") == "local":
        gpus = detect.local_gpus()
        measured = {
            "cores": len(detect.local_cores()),
            "memory_gib": detect.local_memory_gib(),
            "gpus": len(gpus),
            "gpu_model": gpus[0] if gpus else None,
        }
        found[:0] = [Assignment(("site", "node", name), fact, "this machine") for name, fact in measured.items()]
    settings = _settings(resolve_alone(str(last_value(found, "site.name"))), findings)
    if path == SITES / f"{GENERIC}.yaml":
        found += _as_slurm_says(last_value([*settings, *given], "job.partition"), findings)
    return found + settings


def detected_site(findings: Findings, among: list[str] | None = None) -> str | None:
    for name in among or site_names():
        lineage = _lineage(_named_site(name) or Path(name), SITES, findings)
        # A copy of a bundled profile stands in for it. One for another cluster only borrows from it.
        own = [each for each in lineage if Path(each.source).stem == name]
        rule = {it.path: it.value for each in own for it in each.assignments(each.take("detect"), Detect)}
        variables = {path[1]: value for path, value in rule.items() if path[0] == "variables" and path[1:]}
        if detect.matches(Detect(rule.get(("cluster_name",)), variables, rule.get(("host",)))):
            return name
    return None


def _named_site(name: str) -> Path | None:
    return _first_file(name, own_sites()) or _first_file(name, SITES)


def _as_slurm_says(partition: object, findings: Findings) -> list[Assignment]:
    try:
        queue = scontrol.choose(scontrol.queues(), resolve_alone(str(partition)) if partition else None)
    except NoAnswerError as error:
        findings.absent(("site.profile",), f"the site is {GENERIC}, whose nodes only Slurm can describe. {error}")
        return []
    facts: dict[tuple[str, ...], object] = {
        ("site", "node", "cores"): queue.cores,
        ("site", "node", "memory_gib"): queue.memory_gib,
        ("site", "node", "gpus"): queue.gpus,
        ("site", "node", "gpu_model"): queue.gpu_model,
        ("site", "partitions", queue.name, "max_nodes"): queue.max_nodes,
        ("site", "partitions", queue.name, "max_time"): queue.max_time,
        ("job", "partition"): queue.name,
    }
    return [Assignment(path, value, "scontrol") for path, value in facts.items()]


def last_assignment(assignments: list[Assignment], key: str) -> Assignment | None:
    return next((each for each in reversed(assignments) if each.key == key), None)


def last_value(assignments: list[Assignment], key: str) -> object:
    return found.value if (found := last_assignment(assignments, key)) else None


def personal_site(findings: Findings) -> Assignment | None:
    """The site that this person uses where none is named or detected."""
    if not settings_path().exists():
        return None
    document = Document.open(settings_path(), findings)
    named = document.assignments(document.take("site"), str, ("site", "profile"))
    return _beside(named[0], settings_path().parent) if named else None


def _settings(site: str, findings: Findings) -> list[Assignment]:
    if not settings_path().exists():
        return []
    document = Document.open(settings_path(), findings)
    document.take("site")
    found = []
    for name, node, place in document.entries(document.root):
        if name == site:
            found += _spec_keys(document, node)
        elif name.partition(".")[0] in Spec.__dataclass_fields__:
            findings.error_at(place, f"{name} must stand under a site's name, such as `{site}:`.")
        elif name not in site_names() and nearest(name, [site], 0.8):
            findings.warnings.append(f"{place}: the settings for {name} are not used. Did you mean {site}?")
    if misplaced := last_assignment(found, "site.profile"):
        findings.error_at(misplaced.place, "to choose a site, put `site:` at the top level of this file.")
    return found


def _spec_keys(document: Document, node: yaml.Node | None) -> list[Assignment]:
    found = document.assignments(node, Spec)
    return [_beside(each, Path(document.source).parent) if each.path == ("site", "profile") else each for each in found]


def _beside(profile: Assignment, directory: Path) -> Assignment:
    """A profile that a file names is looked for beside that file first."""
    path = _first_file(profile.value or "", directory)
    return Assignment(profile.path, verbatim(str(path)), profile.place) if path else profile


def _lineage(path: Path, bundled: Path, findings: Findings) -> list[Document]:
    """The file after all that it extends, eldest first."""
    opened: list[Document] = []

    def walk(path: Path, heirs: tuple[Path, ...]) -> Iterator[Document]:
        opened.append(document := Document.open(path, findings))
        extends = document.take("extends")
        for parent in extends.value if isinstance(extends, yaml.SequenceNode) else [extends] if extends else []:
            name = parent.value if isinstance(parent, yaml.ScalarNode) else ""
            candidates = [_first_file(name, path.parent), _first_file(name.removeprefix("configs/"), bundled)]
            # My own tiny.yaml may extend the bundled `tiny`.
            found = next((each for each in candidates if each and each.resolve() != path.resolve()), None)
            if found is None:
                close = nearest(name, [*bundled_names(path.parent), *bundled_names(bundled)], 0.8)
                advice = culprit(name) or (f" Did you mean {close}?" if close and close != name else "")
                fault = f"no file `{name}` is beside this one, or bundled.{advice}"
            elif found.resolve() in heirs:
                fault = f"{name} leads back to this file. Break the loop."
            elif len(opened) >= _MOST_FILES or sum(each.nodes for each in opened) > MOST_NODES:
                fault = f"{name} comes after {_MOST_FILES} files, or {MOST_NODES:,} keys and values. Extend less."
            else:
                yield from walk(found, (*heirs, path.resolve()))
                continue
            findings.error_at(document.place(parent), f"extends: {fault}")
            raise InputError("\n".join(findings.errors))
        yield document

    return list(walk(path, ()))


def _first_file(name: str, directory: Path) -> Path | None:
    names = [name] if name else []
    with suppress(ValueError):
        names += [os.path.expanduser(os.path.expandvars(each)) for each in names]  # noqa: PTH111
    candidates = [directory / f"{each}{suffix}" for each in names for suffix in ("", *_SUFFIXES)]
    return next((path.absolute() for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113
