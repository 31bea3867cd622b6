"""Gives a new run what its `init_from` names: a parent's checkpoint, or a pretrained model."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from staffel.data.copier import Copier, Report
from staffel.data.order import Position
from staffel.data.receipts import BOOKS, Item
from staffel.errors import StorageError
from staffel.run import checkpoints, rollbacks
from staffel.run.checkpoints import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.run.heritage import Parent
from staffel.run.manifest import Manifest
from staffel.spec.findings import Findings
from staffel.spec.schema import STRUCTURAL_MEGATRON_FIELDS, Spec
from staffel.submit import pretrained

# With the weights alone, these may differ from the parent's, as they do to extend the context.
_NOT_OF_THE_SHAPE = ("seq", "dropout", "init_std", "rope_base", "rope_scaling")


@dataclass(frozen=True)
class Origin:
    """One that the run has no copy of yet."""

    spec: Spec
    parent: Parent | None

    @classmethod
    def lacked_by(cls, spec: Spec, last: Submission | None, findings: Findings) -> "Origin | None":
        run = Run(Path(spec.run_dir))
        if not spec.init_from.path or not findings.usable("init_from"):
            return None
        if run.path == Path(spec.init_from.path):
            findings.reject(
                "init_from.path", "a branch is a new run. Give it another name, or go back with --from-step."
            )
            return None
        if last and any(event["event"] in ("saved", "branched") for event in run.events.read()):
            return None
        if last and last.spec().init_from == spec.init_from and run.origin.exists():
            return None
        origin = cls(spec, Parent.named_by(spec.init_from))
        if origin.parent is None:
            pretrained.check(spec, findings)
        elif not origin.branches_from:
            _check_shape(spec, origin.parent.submission.spec(), findings)
        return origin

    @property
    def branches_from(self) -> Parent | None:
        return self.parent if self.spec.init_from.load == "all" else None

    def fetch(self, run: Run, report: Report) -> None:
        """The run gets files of its own, so its origin may be pruned or deleted at any time."""
        run.create()
        checkpoints.delete([run.origin])
        if not self.parent:
            return pretrained.fetch(self.spec, run, report)
        source = self.parent.checkpoint
        draft = run.checkpoints / ".origin" / checkpoints.path_of(run, source.step).name
        if not draft.exists():
            checkpoints.delete([draft.parent])
        # The parent may have come to skip batches that lie after this checkpoint.
        position = Position.from_json(source.manifest.position).skipping(rollbacks.skipped_ranges(self.parent.run))
        manifest = dataclasses.replace(
            source.manifest,
            submission=1,
            attempt=0,
            permanent=False,
            marked=False,
            position=dataclasses.asdict(position),
        )
        manifest = manifest if self.branches_from else manifest.of_weights()
        with checkpoints.holding(self.parent.run, source.step):
            _link_or_copy(source, manifest, draft, report)
        manifest.write(draft)
        if self.branches_from:
            # What an interrupted submit has left may be of another step.
            checkpoints.delete(checkpoints.all_directories(run))
            checkpoints.install(run, draft)
        else:
            draft.rename(run.origin)
        checkpoints.delete([draft.parent])

    def record(self, submission: Submission) -> None:
        if parent := self.branches_from:
            submission.record("branched", parent=str(parent.run.path), step=parent.checkpoint.step)


def _link_or_copy(source: Checkpoint, manifest: Manifest, draft: Path, report: Report) -> None:
    """A link takes no room and no time. Another file system, or another owner, may not allow one."""
    draft.mkdir(parents=True, exist_ok=True)
    try:
        for name in manifest.files:
            if not (draft / name).exists():
                os.link(source.path / name, draft / name)
            # A purge goes by timestamps.
            os.utime(draft / name)
    except OSError:
        Copier(draft, [Item.of(str(source.path / name), name) for name in manifest.files]).run(report)
        checkpoints.delete([draft / BOOKS])
    if fault := manifest.damage(draft, manifest.files, checksums=False):
        checkpoints.delete([draft])
        raise StorageError(f"{source.path} has changed while it was taken over ({fault}). Submit again.")


def _check_shape(spec: Spec, theirs: Spec, findings: Findings) -> None:
    pairs = {
        f"model.{name}": (value, getattr(theirs.model, name))
        for name, value in vars(spec.model).items()
        if name not in _NOT_OF_THE_SHAPE
    }
    pairs |= {f"megatron.{it}": (spec.megatron.get(it), theirs.megatron.get(it)) for it in STRUCTURAL_MEGATRON_FIELDS}
    for key, (own, other) in pairs.items():
        if (own or None) != (other or None):
            findings.error(key, f"{key}={own}, and the weights of {theirs.name} have {other}. Leave it out.")
