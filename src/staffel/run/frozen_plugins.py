"""Freezes a spec's plug-ins into a submission, and loads them from there."""

import dataclasses
import os
import pwd
from contextlib import suppress
from pathlib import Path

from staffel.errors import InputError, StorageError
from staffel.run.directory import HOW_TO_RESTORE, Submission
from staffel.spec.plugins.files import Plugin
from staffel.spec.plugins.registry import SECTIONS, load_plugins, loaded_plugins
from staffel.spec.schema.keys import FIXED
from staffel.spec.schema.trainer import Spec
from staffel.system import permissions

TRUST_VARIABLE = "STAFFEL_TRUSTED_USERS"


def freeze_plugins(spec: Spec, draft: Submission) -> None:
    """Write the plug-ins into the submission, and what readers must know about them without running them."""
    loaded = loaded_plugins(spec)
    if not loaded.plugins:
        return
    for index, plugin in enumerate(loaded.plugins):
        for name, content in plugin.files.items():
            source, copy = plugin.directory / name, draft.plugins / str(index) / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            readers = permissions.Readers.allowed_by([source] if source.exists() else [], copy.parent)
            with os.fdopen(permissions.create(copy, readers), "wb") as file:
                file.write(content)
    sections = {name: dataclasses.fields(kind) for name, (kind, _) in SECTIONS.added_to(spec).items()}
    registered = {
        name for registry, entries in loaded.registered.items() if registry is not SECTIONS for name in entries
    }
    record = {
        "plugins": [
            {"original": str(plugin.original), "files": sorted(plugin.files), "digest": plugin.digest}
            for plugin in loaded.plugins
        ],
        "sections": list(sections),
        "fixed_keys": [
            f"{name}.{field.name}"
            for name, fields in sections.items()
            for field in fields
            if field.metadata["on_change"] is FIXED
        ],
        "define_the_model": any(value in registered for value in vars(spec.model).values() if isinstance(value, str)),
    }
    draft.write("plugins", record)


def frozen_digests(submission: Submission) -> dict[Path, str]:
    """Return the digest of each frozen plug-in, by its original path."""
    entries = submission.read("plugins")["plugins"] if submission.has("plugins") else []
    return {Path(entry["original"]): entry["digest"] for entry in entries}


def read_frozen(submission: Submission, original: Path) -> Plugin:
    """Return a plug-in's frozen copy. Raise StorageError if that is not as it was frozen."""
    entries = submission.read("plugins")["plugins"]
    index = [Path(entry["original"]) for entry in entries].index(original)
    plugin = Plugin(original, submission.plugins / str(index))
    way_out = f"{HOW_TO_RESTORE} `submit RUN --update-code` freezes {original} anew."
    try:
        plugin.add(entries[index]["files"])
    except InputError as error:
        raise StorageError(f"{error} {way_out}") from None
    if plugin.digest != entries[index]["digest"]:
        raise StorageError(f"The frozen plug-in in {plugin.directory} has been changed. {way_out}")
    return plugin


def spec_with_plugins(submission: Submission, *, has_libraries: bool = False) -> Spec:
    """Run the submission's frozen plug-ins, and return its spec with all that they register."""
    spec = submission.spec()
    if not spec.plugins:
        return spec
    check_trust(submission)
    originals = [Path(entry["original"]) for entry in submission.read("plugins")["plugins"]]
    plugins = [read_frozen(submission, original) for original in originals]
    return submission.spec_as(load_plugins(plugins, has_libraries=has_libraries))


def spec_for_the_weights(submission: Submission) -> Spec:
    """Return a spec that describes the submission's weights. Its plug-ins run only if they define the model."""
    is_needed = submission.has("plugins") and submission.read("plugins")["define_the_model"]
    return spec_with_plugins(submission) if is_needed else submission.spec()


def check_trust(submission: Submission, what: str = "plug-ins", place: Path | None = None) -> None:
    """Refuse to run another user's code as this user, unless this user has said so or shared the run with them."""
    owner = submission.path.stat().st_uid
    if os.geteuid() in (owner, submission.run.path.stat().st_uid):
        return
    name = str(owner)
    with suppress(KeyError):
        name = pwd.getpwuid(owner).pw_name
    if name not in os.environ.get(TRUST_VARIABLE, "").split(","):
        raise InputError(
            f"This needs the {what} of {submission.run.path}, and would run {name}'s code as you. "
            f"The code is in {place or submission.plugins}. If you trust it, export {TRUST_VARIABLE}={name}."
        )
