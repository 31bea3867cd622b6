"""Which of the site's file systems a run's files lie on, what that means for them, and where they are staged."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from staffel.data.model_files import expand_user
from staffel.data.tokenfile import TokenFile
from staffel.errors import StorageError
from staffel.spec.findings import Findings
from staffel.spec.loading.derive import BUILTIN, names_examples
from staffel.spec.loading.interpolation import UNSET_PREFIX
from staffel.spec.notation import format_bytes
from staffel.spec.schema.site import FileSystem
from staffel.spec.schema.trainer import Spec
from staffel.storage.copier import Copier
from staffel.storage.receipts import STATE_DIRECTORY, SourceFile
from staffel.storage.staging import StagedFile, Staging
from staffel.storage.token_header import SUFFIXES, dtype_bytes
from staffel.system import permissions

_INDEX_BYTES_A_DOCUMENT = 20


def check_storage(spec: Spec, findings: Findings) -> None:
    for key, _, path, system in _placed(spec):
        if not system.on_nodes:
            text = f"{path} lies on {system.path}, which {spec.site.name}'s compute nodes do not see."
            remedy = "data.stage=scratch copies it from here." if key == "data.root" else system.note
            findings.error(key, f"{text} {remedy}".strip())
    if archive := spec.checkpoint.archive:
        if Path(os.path.realpath(archive), spec.name).is_relative_to(spec.run_dir):
            findings.reject("checkpoint.archive", f"{archive}/{spec.name} is the run's own place. Name another.")
        elif (found := spec.site.file_system(archive)) and found.purge_days:
            findings.warn(
                "checkpoint.archive", f"{archive} is no durable place: it keeps files {found.purge_days} days."
            )


def purge_notes(spec: Spec) -> Iterator[str]:
    purged: dict[tuple[str, int, str], dict[str, None]] = {}
    for _, what, _, system in _placed(spec):
        if system.purge_days:
            purged.setdefault((system.path, system.purge_days, system.note), {})[what] = None
    for (path, days, note), whats in purged.items():
        yield f"{path} keeps {' and '.join(whats)} for {days} days. {note}".strip()


def stage_directory(spec: Spec) -> str:
    scratch = str(spec.site.scratch or UNSET_PREFIX)
    # With a run_dir of its own, a spec may do without the site's scratch.
    is_missing = not spec.site.scratch or (UNSET_PREFIX in scratch and UNSET_PREFIX not in spec.run_dir)
    return os.path.realpath(spec.data.stage_dir or Path(Path(spec.run_dir).parent if is_missing else scratch, "staged"))


def plan_staging(spec: Spec, files: Sequence[TokenFile]) -> Staging | None:
    if spec.data.stage == "none":
        return None
    directory = stage_directory(spec)
    scratch = spec.site.file_system(directory)

    def staged(file: TokenFile) -> StagedFile:
        system = spec.site.file_system(f"{file.prefix}.bin")
        is_in_place = system is not None and system is scratch
        return StagedFile(file.prefix, file.fingerprint, bool(system and not system.on_nodes), is_in_place)

    staging = Staging(directory, [staged(file) for file in files])
    return (
        staging if _is_usable(staging) else Staging(str(permissions.per_user_directory(Path(directory))), staging.files)
    )


def _is_usable(staging: Staging) -> bool:
    """Whether this user can read the copies that colleagues have made there, and add those that are missing."""
    directory = Path(staging.directory)
    copies = [directory / (file.name + suffix) for file in staging.files if not file.is_in_place for suffix in SUFFIXES]
    missing = [path for path in copies if not os.access(path, os.R_OK)]
    if not missing or not os.access(directory, os.F_OK):
        return True
    written = [
        directory / STATE_DIRECTORY,
        directory / STATE_DIRECTORY / "lock",
        directory / STATE_DIRECTORY / "drafts",
        *missing,
    ]
    return not any(map(os.path.lexists, missing)) and all(map(permissions.may_write, written))


def check_room(spec: Spec, staging: Staging, files: Sequence[TokenFile], findings: Findings) -> list[SourceFile]:
    """Returns what scratch lacks. The run's own data is not among it, as long as the run does not have that."""
    at_hand = [file for file in staging.files if Path(f"{file.source}.idx").exists()]
    items: list[SourceFile] = []
    try:
        items = Staging(staging.directory, at_hand).due_copies(on_login_node=True).items
        Copier(Path(staging.directory), items).check_space()
    except StorageError as error:
        findings.error_unless_dry_run(("data.stage", "data.stage_dir"), f"{error} Make room, or set data.stage_dir.")
    image, room_gb = spec.container.image, spec.site.node.disk_gb
    needed = sum(file.tokens * dtype_bytes(file.dtype) + file.sequences * _INDEX_BYTES_A_DOCUMENT for file in files)
    needed += Path(image).stat().st_size if image and Path(image).is_file() else 0
    if spec.data.stage == "node" and room_gb is not None and needed > room_gb * 1e9:
        findings.error(
            ("data.stage", "site.node.disk_gb"),
            f"data.stage=node needs {format_bytes(needed)} on each node, and those of {spec.site.name} have "
            f"{format_bytes(room_gb * 1e9) if room_gb else 'no disk'}. Use data.stage=scratch.",
        )
    return items


def _placed(spec: Spec) -> Iterator[tuple[str, str, str, FileSystem]]:
    """What the ranks read and write."""
    paths = [("run_dir", "the run", str(spec.run_dir)), ("container.image", "the image", spec.container.image or "")]
    if spec.data.stage != "none":
        paths.append(("data.stage_dir", "the data's copy", stage_directory(spec)))
    for each in spec.data.sets + spec.validation.sets if spec.data.stage == "none" else ():
        read = (path for path in each.paths if not path.startswith(BUILTIN) and not names_examples(path, spec))
        whole = (Path(spec.data.root or "", expand_user(path)) for path in read)
        paths += [("data.root", "the data", str(path)) for path in whole]
    for key, what, path in paths:
        if path and (system := spec.site.file_system(path)):
            yield key, what, path, system
