"""Restores from a run's archive the files that a purge has deleted."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from staffel.run import registry, sharing
from staffel.run.directory import Run, Submission
from staffel.spec.findings import Findings
from staffel.spec.schema.keys import PathText
from staffel.storage.archive import Archive
from staffel.storage.copier import Copier, ProgressCallback
from staffel.storage.receipts import STATE_DIRECTORY
from staffel.storage.run_transfer import copy_journals, frozen_files, has_whole_events
from staffel.system.walk import remove_trees
from staffel.workloads.registry import stored_spec


@dataclass(frozen=True)
class ArchiveRestorer:
    """Restores a run for a submit. In a dry run, it only warns of what a real submit would restore."""

    from_step: int | None
    findings: Findings
    report: ProgressCallback

    def locate_spec(self, target: str) -> tuple[str, Run | None]:
        """Return where the spec of `target` can be read. `target` may be a deleted run, or an archive's path.

        The second value is the run itself, if a dry run has to read the spec from the archive.
        """
        given, *known = (Archive(Run(path)) for path in (Path(target).resolve(), *registry.find_archives(target)))
        is_archive = bool(given.source_run())
        found = {run: archive for archive in ([given] if is_archive else known) if (run := archive.source_run())}
        if len(found) != 1:
            return target, None
        ((run, archive),) = found.items()
        last = run.last_submission() if run.exists() else None
        if not is_archive and registry.runs_named(target) and (not run.exists() or _is_readable(last)):
            return target, None
        if not _is_readable(last):
            self.from_archive(archive, run)
        return (str(run.path), None) if _is_readable(last) or not self.findings.dry_run else (str(archive.path), run)

    def from_archive(self, archive: Archive, run: Run) -> None:
        """Copy from the archive what the run directory lacks. Undamaged files are never replaced."""
        archive.check_belongs_to(run)
        if not archive.source_run() or not archive.copy.exists():
            return
        files = [item for item in frozen_files(archive.copy) if not (run.path / item.name).exists()]
        candidates = archive.resume_candidates(run, self.from_step)
        if not (files or candidates) and run.exists() and has_whole_events(run):
            return
        if self.findings.dry_run:
            what = f"step {candidates[0].step:,}" if candidates else "files"
            return self.findings.warn((), f"A real submit would first bring {what} back from {archive.path}.")
        if not run.path.exists():
            sharing.apply_share(
                replace(stored_spec(archive.copy.require_submission()), run_dir=PathText(str(run.path)))
            )
        with sharing.writing_to(run):
            Copier(run.path, files).run()
            remove_trees([run.path / STATE_DIRECTORY])
            copy_journals(archive.copy, run)
            step = archive.restore(run, self.from_step, self.report, partial(self.findings.warn, ()))
        what = f"Step {step:,} was" if step else "They were"
        self.findings.warn((), f"{run.path} had lost files. {what} brought back from {archive.path}.")


def _is_readable(submission: Submission | None) -> bool:
    return bool(submission and submission.has("spec") and submission.has("origins"))
