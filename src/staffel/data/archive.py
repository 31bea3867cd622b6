"""A run's copy on durable storage. It is a run directory itself, with fewer checkpoints and without the logs."""

import math
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.data.copier import THREADS, Copier, Report, items_in
from staffel.data.locks import Locks
from staffel.data.receipts import BOOKS, Item
from staffel.errors import InputError, StorageError
from staffel.run import checkpoints
from staffel.run.checkpoints import Checkpoint
from staffel.run.directory import Run, read_json, write_json
from staffel.run.manifest import Manifest
from staffel.spec.schema import Spec

HOLDER = "archive"


@dataclass(frozen=True)
class Archive:
    copy: Run

    @classmethod
    def of(cls, spec: Spec) -> "Archive | None":
        return cls(Run(Path(os.path.realpath(spec.checkpoint.archive), spec.name))) if spec.checkpoint.archive else None

    @property
    def path(self) -> Path:
        return self.copy.path

    def original(self) -> Run | None:
        """The run that it was made from. None for any other directory, also for a copy of an archive."""
        marker = read_json(self._marker) if self._marker.is_file() else {}
        return Run(Path(marker["run_dir"])) if marker.get("archive") == os.path.realpath(self.path) else None

    def check_belongs_to(self, run: Run) -> None:
        if not (original := self.original()):
            if any(self.path.glob("[!.]*")):
                raise InputError(f"{self.path} holds files and is not an archive. Set another checkpoint.archive.")
            return
        ours, theirs = (
            each.events.path.read_bytes() if each.events.path.exists() else None for each in (run, self.copy)
        )
        is_same = original == run if ours is None else ours.startswith((theirs or b"").rpartition(b"\n")[0])
        if not is_same or (original != run and original.exists()):
            whose = "an earlier run in" if original == run else "the run in"
            raise InputError(
                f"{self.path} is the archive of {whose} {original.path}. Use another name or checkpoint.archive."
            )

    def usable(self, events: Sequence[dict[str, Any]]) -> list[Checkpoint]:
        """Newest first."""
        return [each for each in checkpoints.committed(self.copy) if not _is_abandoned(each.manifest, events)]

    def update(self, run: Run, report: Report = lambda *_: None, *, renew: bool = True) -> list[int] | None:
        """The steps that were copied, or None if another process is at it. `renew` replaces the recent checkpoint."""
        self.check_belongs_to(run)
        with closing(Locks(self.path / BOOKS / "archive.lock")) as locks:
            if not locks.take():
                return None
            self._copy_records(run)
            events = run.events.read()
            for each in checkpoints.committed(self.copy):
                if _is_abandoned(each.manifest, events):
                    checkpoints.set_aside(self.copy, each.path)
            steps = [each.step for each in self._due(run, events, renew=renew) if self._take(run, each, report)]
            checkpoints.hold(run, HOLDER, None)
            if steps:
                self._prune()
                self._copy_records(run)
            return steps

    def _due(self, run: Run, events: Sequence[dict[str, Any]], *, renew: bool) -> list[Checkpoint]:
        """The newest comes first, since it is the one that a resume needs."""
        have = [each.manifest for each in checkpoints.committed(self.copy) if not each.size_damage()]
        whole = [it for it in checkpoints.committed(run) if not _is_abandoned(it.manifest, events) and _is_whole(it)]
        is_newer = whole and all(whole[0].step >= manifest.step for manifest in have)
        recent = whole[:1] if is_newer and (renew or not have) else []
        wanted = [*recent, *(each for each in whole if each.manifest.permanent and each not in recent)]
        return [each for each in wanted if each.manifest not in have]

    def _take(self, run: Run, checkpoint: Checkpoint, report: Report) -> bool:
        checkpoints.hold(run, HOLDER, checkpoint.step)
        try:
            transfer(checkpoint, self.copy, report)
        except (OSError, StorageError):
            # It was pruned before the hold, or replaced by its portable form.
            if Manifest.read(checkpoint.path) != checkpoint.manifest:
                return False
            raise
        run.record("archived", step=checkpoint.step, form=checkpoint.manifest.form)
        return True

    def _prune(self) -> None:
        aside = checkpoints.aside(self.copy)
        passing = [path for path in aside if not ((manifest := Manifest.read(path)) and manifest.permanent)]
        checkpoints.delete([*(each.path for each in checkpoints.unneeded(self.copy, keep_last=1)), *passing])

    def _copy_records(self, run: Run) -> None:
        write_json(self._marker, {"run_dir": str(run.path), "archive": os.path.realpath(self.path)})
        Copier(self.path, frozen_files(run)).run()
        copy_journals(run, self.copy)

    @property
    def _marker(self) -> Path:
        return self.path / "archive.json"


class Pace:
    """Updates an archive when a checkpoint has come, and renews its recent one only so often."""

    def __init__(self, archive: Archive, run: Run, every_seconds: float) -> None:
        self._archive, self._run, self._every_seconds = archive, run, every_seconds
        self._seen: object = None
        self._renewed = -math.inf

    def update_if_due(self, report: Report) -> list[int] | None:
        """None if nothing was due, or another process is at it."""
        renew = time.monotonic() - self._renewed >= self._every_seconds
        if (now := (checkpoints.directories(self._run), renew)) == self._seen:
            return None
        if (steps := self._archive.update(self._run, report, renew=renew)) is not None:
            self._seen, self._renewed = now, time.monotonic() if steps and renew else self._renewed
        return steps


def frozen_files(run: Run) -> list[Item]:
    """What a resume needs and never changes."""
    directories = [path for path in (run.submission(1).path.parent, run.own_data) if path.is_dir()]
    return [item for path in directories for item in items_in(path, f"{path.name}/", hidden=False)]


def copy_journals(source: Run, target: Run) -> None:
    """Only where the target's are shorter. It is a run directory from here on, whose attempts go on counting."""
    for ours, theirs in ((source.metrics.path, target.metrics.path), (source.events.path, target.events.path)):
        if ours.exists() and ours.stat().st_size > (theirs.stat().st_size if theirs.exists() else 0):
            with ours.open("rb") as old, (draft := theirs.with_name(f".{theirs.name}.draft")).open("wb") as new:
                shutil.copyfileobj(old, new)
                new.flush()
                os.fsync(new.fileno())
            draft.replace(theirs)
    target.create()
    if last := max((event.get("attempt") or 0 for event in target.events.read()), default=0):
        target.attempt_path(last).mkdir(exist_ok=True)
    if submission := target.last_submission():
        target.link_to(submission)


def transfer(checkpoint: Checkpoint, to: Run, report: Report) -> None:
    """It appears there only once every file has the checksum that it had when it was saved."""
    manifest, incoming = checkpoint.manifest, to.checkpoints / ".incoming"
    draft = incoming / f"{manifest.attempt}-{manifest.form}" / checkpoint.path.stem
    if not draft.exists():
        checkpoints.delete([incoming])
    draft.mkdir(parents=True, exist_ok=True)
    Copier(draft, [Item.of(str(checkpoint.path / name), name) for name in manifest.files]).run(report)
    with ThreadPoolExecutor(THREADS) as pool:
        faults = pool.map(lambda name: manifest.damage(draft, [name], checksums=True), manifest.files)
        fault = next(filter(None, faults), None)
    if fault:
        checkpoints.delete([incoming])
        raise DamagedCheckpointError(f"{checkpoint.path} is damaged: {fault}.")
    checkpoints.delete([draft / BOOKS])
    manifest.write(draft)
    checkpoints.install(to, draft)
    checkpoints.delete([incoming])


class DamagedCheckpointError(StorageError):
    pass


def _is_whole(checkpoint: Checkpoint) -> bool:
    return checkpoint.path.name == checkpoint.path.stem and not checkpoint.size_damage()


def _is_abandoned(manifest: Manifest, events: Sequence[dict[str, Any]]) -> bool:
    """Whether the run has since gone back to before it."""
    for event in events:
        if event["event"] in ("resumed", "initialised") and event["attempt"] > manifest.attempt > 0:
            back_to = event["step"]
        elif event["event"] == "rollback" and event["attempt"] >= manifest.attempt > 0:
            back_to = event["to_step"]
        elif event["event"] == "submitted" and event["submission"] > manifest.submission:
            back_to = event.get("from_step") or manifest.step
        else:
            continue
        if back_to < manifest.step:
            return True
    return False
