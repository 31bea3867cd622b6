"""Keeps a run's archive on durable storage: a run directory of its own, with fewer checkpoints and no logs."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from staffel.errors import InputError, StorageError
from staffel.run import copies
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.checkpoints.retention import Retention, RetentionRules
from staffel.run.directory import Run
from staffel.run.events import Archived, NotArchived, Restored
from staffel.run.files.json_files import read_json
from staffel.run.state import RunState
from staffel.spec.schema.launch import LaunchSpec
from staffel.storage import run_transfer
from staffel.storage.copier import Copier, ProgressCallback
from staffel.storage.receipts import STATE_DIRECTORY
from staffel.storage.run_transfer import DamagedCheckpointError, copy_checkpoint, has_whole_events, protect_archive
from staffel.system import atomic
from staffel.system.locks import Locks
from staffel.system.walk import remove_trees

CHECKPOINT_HOLDER = "archive"


@dataclass(frozen=True)
class Archive:
    copy: Run

    @classmethod
    def from_spec(cls, spec: LaunchSpec) -> "Archive | None":
        return cls(Run(path)) if (path := committed.archive_path(spec)) else None

    @property
    def path(self) -> Path:
        return self.copy.path

    def source_run(self) -> Run | None:
        """Return the run that the archive was made from. Any other directory gives None, even a copy of an archive."""
        marker = read_json(self._marker) if self._marker.is_file() else {}
        return Run(Path(marker["run_dir"])) if marker.get("archive") == os.path.realpath(self.path) else None

    def check_belongs_to(self, run: Run) -> None:
        if not (original := self.source_run()):
            if any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} holds files and is not an archive. Set another checkpoint.archive.")
            return
        if not self._belongs_to(run, original):
            owner = f"{'an earlier' if original == run else 'the'} run in {original.path}"
            raise InputError(f"{self.path} is the archive of {owner}. Use another name or checkpoint.archive.")

    def _belongs_to(self, run: Run, original: Run) -> bool:
        """Return whether the run has the archive's id (after a purge, its path), and all the archive's events."""
        run_id, archived = copies.run_id(run), self.copy.identity()
        if not (run_id == archived.run_id if run_id and archived else original == run):
            return False
        if not has_whole_events(run) or not self.copy.events.path.exists():
            return True
        return run.events.path.read_bytes().startswith(self.copy.events.path.read_bytes().rpartition(b"\n")[0])

    def resume_candidates(self, run: Run, from_step: int | None) -> list[Checkpoint]:
        """Return the archived checkpoints that the run should resume from in place of its own, newest first."""
        state, own_steps = (run if has_whole_events(run) else self.copy).state(), committed.whole_steps(run)
        if from_step:
            wanted = [saved for saved in committed.resumable(self.copy) if saved.step == from_step not in own_steps]
        else:
            wanted = [saved for saved in committed.resumable(self.copy) if saved.step > max(own_steps, default=0)]
        return [saved for saved in wanted if not (saved.size_damage() or _is_abandoned(saved.manifest, state))]

    def restore(
        self, run: Run, from_step: int | None, report: ProgressCallback, warn: Callable[[str], None]
    ) -> int | None:
        """Copy the first sound checkpoint among `resume_candidates` back into the run, and return its step."""
        run.check_claim()
        self.check_belongs_to(run)
        for checkpoint in self.resume_candidates(run, from_step):
            try:
                copy_checkpoint(checkpoint, run, report)
            except DamagedCheckpointError as error:
                warn(str(error))
            else:
                run.record(Restored(archive=str(self.path), step=checkpoint.step))
                return checkpoint.step
        return None

    def update(self, run: Run, report: ProgressCallback = lambda *_: None, *, renew: bool = True) -> list[int] | None:
        """Copy the due checkpoints, with `renew` the newest too. Return their steps, or None if the lock is taken."""
        run.check_claim()
        self.check_belongs_to(run)
        if not has_whole_events(run):
            raise StorageError(f"{run.events.path} has lost its beginning. `submit` brings it back from the archive.")
        protect_archive(run, self.copy)
        with closing(Locks(self.path / STATE_DIRECTORY / "archive.lock")) as locks:
            if not locks.take():
                return None
            self._copy_records(run)
            state, steps = run.state(), []
            for checkpoint in committed.resumable(self.copy):
                if _is_abandoned(checkpoint.manifest, state):
                    committed.set_aside(self.copy, checkpoint.path)
            for checkpoint in self._due(run, state, renew=renew):
                if self._add_checkpoint(run, checkpoint, report):
                    steps.append(checkpoint.step)
                    self._prune()
                    self._copy_records(run)
            run.check_claim()
            protect_archive(run, self.copy)
            committed.hold(run, CHECKPOINT_HOLDER, None)
            return steps

    def _due(self, run: Run, state: RunState, *, renew: bool) -> list[Checkpoint]:
        """Return the checkpoints that the archive should get. The newest comes first, since a resume needs it."""
        archived = [saved.manifest for saved in committed.resumable(self.copy) if not saved.size_damage()]
        whole = [saved for saved in committed.resumable(run) if _is_worth_keeping(saved, state)]
        is_newer = whole and all(whole[0].step >= manifest.step for manifest in archived)
        recent = whole[:1] if is_newer and (renew or not archived) else []
        wanted = [*recent, *(saved for saved in whole if saved.manifest.permanent and saved not in recent)]
        return [saved for saved in wanted if saved.manifest not in archived]

    def _add_checkpoint(self, run: Run, checkpoint: Checkpoint, report: ProgressCallback) -> bool:
        step, saved_by, form = checkpoint.step, checkpoint.manifest.attempt, _form(checkpoint.manifest)
        committed.hold(run, CHECKPOINT_HOLDER, step)
        try:
            copy_checkpoint(checkpoint, self.copy, report)
        except (OSError, StorageError) as error:
            # The checkpoint was pruned before the hold, or has been marked since.
            if Manifest.read(checkpoint.path) != checkpoint.manifest:
                return False
            if not isinstance(error, DamagedCheckpointError):
                raise
            run.record(NotArchived(step=step, saved_by=saved_by, form=form))
            (run.last_submission() or run.submission(1)).warn(f"{error} It is left out of the archive.")
            return False
        run.record(Archived(step=step, saved_by=saved_by, form=form, archive=str(self.path)))
        return True

    def _prune(self) -> None:
        aside = committed.set_aside_paths(self.copy)
        temporary = [path for path in aside if not ((manifest := Manifest.read(path)) and manifest.permanent)]
        remove_trees([*Retention(self.copy, RetentionRules(keep_last=1)).unneeded(), *temporary])

    def _copy_records(self, run: Run) -> None:
        run.check_claim()
        atomic.write_json(self._marker, {"run_dir": str(run.path), "archive": os.path.realpath(self.path)})
        Copier(self.path, run_transfer.frozen_files(run)).run()
        run_transfer.copy_journals(run, self.copy)
        protect_archive(run, self.copy)

    @property
    def _marker(self) -> Path:
        return self.path / "archive.json"


class ArchiveUpdater:
    """Updates an archive after each new checkpoint, but renews its latest checkpoint only once in `every_seconds`."""

    def __init__(self, archive: Archive, run: Run, every_seconds: float) -> None:
        self._archive, self._run, self._every_seconds = archive, run, every_seconds
        self._seen: object = None
        self._last_renewal = -math.inf

    def update_if_due(self, report: ProgressCallback) -> list[int] | None:
        """Update the archive and return the copied steps, or None if nothing changed or the archive is locked."""
        renew = time.monotonic() - self._last_renewal >= self._every_seconds
        if (now := (committed.resumable_directories(self._run), renew)) == self._seen:
            return None
        if (steps := self._archive.update(self._run, report, renew=renew)) is not None:
            self._seen, self._last_renewal = now, time.monotonic() if steps and renew else self._last_renewal
        return steps


def _form(manifest: Manifest) -> str | None:
    return manifest.format_1.get("form")


def _is_worth_keeping(checkpoint: Checkpoint, state: RunState) -> bool:
    manifest = checkpoint.manifest
    is_damaged = any(
        (event.step, event.saved_by) == (manifest.step, manifest.attempt) and _form(manifest) in (None, event.form)
        for event in state.all(NotArchived)
    )
    is_being_replaced = checkpoint.path.name != checkpoint.path.stem
    return not (is_damaged or is_being_replaced or checkpoint.size_damage() or _is_abandoned(manifest, state))


def _is_abandoned(manifest: Manifest, state: RunState) -> bool:
    return state.is_abandoned(manifest.step, manifest.attempt, manifest.submission)
