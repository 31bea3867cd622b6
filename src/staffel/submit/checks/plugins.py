"""Finds before the queue what the stand-ins hide: names in a plug-in that the ranks' libraries do not have."""

import ast
import dataclasses
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from staffel.cluster.script import job_sets_up_python
from staffel.spec.findings import Findings, closest_match
from staffel.spec.plugins.files import Plugin
from staffel.spec.plugins.importer import is_installed
from staffel.spec.plugins.library_uses import Use, library_uses
from staffel.spec.plugins.registry import SECTIONS, loaded_plugins
from staffel.spec.plugins.stand_ins import RANK_LIBRARIES
from staffel.spec.schema.keys import leaves
from staffel.spec.schema.launch import LaunchSpec
from staffel.spec.secret_detection import holds_a_shell_secret, holds_credential
from staffel.submit.checks import library_probe
from staffel.submit.checks.programs import ask_ranks_python

_WELL_KNOWN = (*RANK_LIBRARIES, "numpy", "staffel")
# Importing torch and megatron-core from a cold parallel file system takes this long.
_TIMEOUT_SECONDS = 120
_Missing = dict[str, tuple[str, str] | None]
# The names that exist, by the image and the Python that were asked. A process may submit many runs.
_found: dict[tuple[str | None, str | None], set[str]] = {}


class _Site(NamedTuple):
    """A use of a library's name, and where it stands."""

    plugin: Plugin
    file: str
    use: Use

    @property
    def library(self) -> str:
        return self.use.name.partition(".")[0]


def check_plugins(spec: LaunchSpec, findings: Findings) -> None:
    if not loaded_plugins(spec).plugins:
        return
    _refuse_secrets(spec, findings)
    sites = list(_library_sites(spec, findings))
    missing = _look_up(spec, {site.use.name for site in sites}, findings)
    reported: set[tuple[str, bool]] = set()
    for site in sites:
        place = f"{site.plugin.shown(site.file)}:{site.use.line}"
        if site.use.name in missing:
            fault, is_certain = _fault(site, missing[site.use.name]), not site.use.is_conditional
        else:
            fault, is_certain = _guess_fault(site), False
        if not fault or {(fault, True), (fault, is_certain)} & reported:
            continue
        reported.add((fault, is_certain))
        if is_certain:
            findings.error_at(place, fault)
        else:
            findings.warn((), f"{place}: {fault}")


def _refuse_secrets(spec: LaunchSpec, findings: Findings) -> None:
    sections = {name: dataclasses.asdict(getattr(spec, name)) for name in SECTIONS.added_to(spec)}
    for path, value in leaves(sections):
        if holds_credential(str(value)) or holds_a_shell_secret(str(value)):
            key = ".".join(path)
            findings.error(key, f"{key} holds a secret, which spec.json would show. Put it under env, and read that.")


def _library_sites(spec: LaunchSpec, findings: Findings) -> Iterator[_Site]:
    """Yield the libraries' names in all modules. A package's modules that nothing imports may be broken unnoticed."""
    importer = loaded_plugins(spec).importer
    assert importer is not None
    for plugin in loaded_plugins(spec).plugins:
        for file in (file for file in plugin.files if file.endswith(".py")):
            is_imported = importer.has_imported(plugin, file)
            try:
                tree = ast.parse(plugin.files[file])
            except (SyntaxError, ValueError) as error:
                findings.warn((), f"{plugin.shown(file)}:{getattr(error, 'lineno', 1)}: this is not valid Python.")
                continue
            for use in library_uses(tree):
                site = _Site(plugin, file, use._replace(is_conditional=use.is_conditional or not is_imported))
                if not importer.private_name(plugin, site.library):
                    yield site
            for node in ast.walk(tree):
                if isinstance(node, ast.Name) and node.id == "__file__":
                    advice = "only .py files are frozen. For another, use staffel.plugins.data_file, not __file__."
                    findings.warn((), f"{plugin.shown(file)}:{node.lineno}: {advice}")


def _look_up(spec: LaunchSpec, names: set[str], findings: Findings) -> _Missing:
    """Return the answers of `missing_part` in the ranks' Python, for the names that this machine can tell about."""
    is_this_python = not (spec.container.image or spec.job.python or job_sets_up_python(spec))
    missing: _Missing = {name: library_probe.missing_part(name) for name in names if _is_at_hand(name, is_this_python)}
    found = _found.setdefault((spec.container.image, spec.job.python), set())
    missing |= dict.fromkeys(names & found)
    others = sorted(names - missing.keys())
    # A dry run has no time to import torch, and must not start any program that the spec names.
    if others and not findings.dry_run and not findings.errors:
        probe = Path(library_probe.__file__).read_text()
        answers = ask_ranks_python(spec, probe, stdin=json.dumps(others), timeout=_TIMEOUT_SECONDS) or {}
        found |= {name for name, answer in answers.items() if answer is None}
        # `submit` is about to install torch and its like into this Python, or else says that they are missing.
        is_incomplete = is_this_python and not all(map(importlib.util.find_spec, ("torch", "megatron")))
        return missing | {
            name: answer
            for name, answer in answers.items()
            if not (is_incomplete and name.partition(".")[0] in _WELL_KNOWN)
        }
    return missing


def _is_at_hand(name: str, is_this_python: bool) -> bool:
    """Return whether this process can look a name up at no cost, with the answer that the ranks would get."""
    library = name.partition(".")[0]
    return library == "staffel" or (is_this_python and (library in sys.stdlib_module_names or _is_imported(library)))


def _is_imported(library: str) -> bool:
    # Only a notebook or a script has imported these. Any other module may come from its own directory.
    return library in _WELL_KNOWN and sys.modules.get(library) is not None


def _fault(site: _Site, answer: tuple[str, str] | None) -> str | None:
    if answer is None:
        return None
    name, similar = answer
    if name != site.library:
        return f"{name} does not exist in the ranks' {site.library}." + f" Did you mean {similar}?" * bool(similar)
    return f"the ranks' Python has no module {name}. {_advice(site) or 'Install it there.'}"


def _guess_fault(site: _Site) -> str | None:
    """Return a doubt about an import that the ranks' Python was not asked about."""
    if site.library in _WELL_KNOWN or is_installed(site.library, site.plugin):
        return None
    return f"this machine has no module {site.library}. {_advice(site) or 'The ranks need it.'}"


def _advice(site: _Site) -> str | None:
    beside = (site.plugin.original.parent / site.file).parent / site.library
    for path in (beside.with_suffix(".py"), beside / "__init__.py"):
        if path.is_file() and "/" in site.file:
            return f"Within a package, write `from . import {site.library}`."
        if path.is_file():
            return f"Add {path if path.stem == site.library else beside} to `plugins`, so that it is frozen too."
    similar = closest_match(site.library, [*_WELL_KNOWN, *sys.stdlib_module_names], 0.75)
    return f"Did you mean {similar}?" if similar else None
