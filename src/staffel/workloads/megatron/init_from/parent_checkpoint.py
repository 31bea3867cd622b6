"""Gives a new run what its `init_from` names: a parent's checkpoint, or a pretrained model."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from staffel.convert.init_from import Parent
from staffel.data.corpus.sample_order import DataPosition
from staffel.data.model_files import CONFIG
from staffel.errors import InputError, StaffelError, StorageError
from staffel.run.checkpoints import committed, lora_base, past_saves, rollbacks
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.directory import Run, Submission
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import STRUCTURAL_MEGATRON_FIELDS, Spec
from staffel.storage.copier import ProgressCallback
from staffel.storage.run_transfer import link_or_copy
from staffel.workloads.megatron.init_from import pretrained_model

# With the weights alone, these may differ from the parent's, as they do to extend the context.
_NOT_OF_THE_SHAPE = ("seq", "dropout", "init_std", "rope_base", "rope_scaling")
_REGAIN = "Submit or export that run once, which fetches it again."


@dataclass(frozen=True)
class Origin:
    """One that the run has no copy of yet."""

    spec: Spec
    parent: Parent | None
    lost_base: lora_base.Files | None = None  # What a LoRA run has had, and must get again.
    start: tuple[int, int] | None = None  # The step and the tokens that Megatron-LM had reached.

    @classmethod
    def lacked_by(cls, spec: Spec, last: Submission | None, findings: Findings) -> "Origin | None":
        run = Run(Path(spec.run_dir))
        if not spec.init_from.path or not findings.is_usable("init_from"):
            return None
        if run.path == Path(spec.init_from.path):
            findings.reject(
                "init_from.path", "a branch is a new run. Give it another name, or go back with --from-step."
            )
            return None
        if last and past_saves.checkpoint_evidence(run):
            return cls._lost_by(spec, run, findings) if spec.lora.rank else None
        if last and run.init_from_dir.exists() and _was_checked(spec, last.spec()):
            return None
        origin = cls(spec, Parent.named_by(spec.init_from))
        if origin.parent is None:
            return dataclasses.replace(origin, start=pretrained_model.check(spec, findings))
        if not origin.branches_from:
            _check_weights(spec, origin.parent, findings)
        elif fault := lora_base.size_damage(origin.parent.run.init_from_dir, origin.parent.checkpoint.manifest.base):
            findings.error("init_from.path", f"{origin.parent.run.init_from_dir} has lost the base: {fault}. {_REGAIN}")
        return origin

    @classmethod
    def _lost_by(cls, spec: Spec, run: Run, findings: Findings) -> "Origin | None":
        recorded = next((each.manifest.base for each in committed.with_weights(run)), {})
        if not (fault := lora_base.size_damage(run.init_from_dir, recorded)):
            return None
        findings.warn((), f"{run.init_from_dir} has lost the base ({fault}), which is fetched again.")
        return cls(spec, None, recorded)

    @property
    def branches_from(self) -> Parent | None:
        return self.parent if self.spec.init_from.load == "all" else None

    def fetch(self, run: Run, report: ProgressCallback) -> None:
        """Bring the files into `run`, a directory that no job reads. The origin may then be pruned or deleted."""
        run.checkpoints.mkdir(parents=True, exist_ok=True)
        # An interrupted submit may have left those of another origin.
        committed.delete([run.init_from_dir, *committed.all_directories(run)])
        if self.lost_base:
            return _fetch_base(self.spec, run, self.lost_base, report)
        if not self.parent:
            return pretrained_model.fetch(self.spec, run, report)
        source = self.parent.checkpoint
        if source.manifest.base:
            pretrained_model.share_origin(self.parent.run, run, report)
        draft = run.checkpoints / ".origin" / committed.checkpoint_path(run, source.step).name
        if not draft.exists():
            committed.delete([draft.parent])
        # The parent may have come to skip batches that lie after this checkpoint.
        position = DataPosition.from_json(source.manifest.position).skipping(rollbacks.skipped_ranges(self.parent.run))
        manifest = dataclasses.replace(
            source.manifest,
            submission_id=None,
            attempt=0,
            permanent=False,
            marked=False,
            position=dataclasses.asdict(position),
        )
        manifest = manifest if self.branches_from else manifest.without_optimizer()
        with committed.holding(self.parent.run, source.step):
            _take_over(source, manifest, draft, report)
        manifest.write(draft)
        if self.branches_from:
            committed.install(run, draft)
        else:
            draft.rename(run.init_from_dir)
        committed.delete([draft.parent])


@dataclass(frozen=True)
class Lineage:
    """Where the weights that a submission starts from have come from."""

    trainer: Submission | None = None  # The submission that has trained or taken them, if they are a run's.
    model: str | None = None  # Otherwise, where the pretrained model is.
    accepted: Submission | None = None  # A submission whose data was accepted for these weights.
    resumes: bool = False  # Whether the submission goes on from a checkpoint, and not from weights alone.

    @classmethod
    def of(cls, spec: Spec, origin: Origin | None, last: Submission | None) -> "Lineage":
        if last and past_saves.checkpoint_evidence(last.run):
            return cls(last, accepted=last, resumes=True)
        if origin and (parent := origin.branches_from):
            return cls(parent.submission, accepted=parent.submission, resumes=True)
        accepted = last if last and last.spec().init_from == spec.init_from else None
        if origin:
            return cls(origin.parent.submission) if origin.parent else cls(None, spec.init_from.path, accepted)
        if not accepted or not spec.init_from.path:
            return cls(accepted=accepted)
        copy = accepted.run.init_from_dir
        return cls(None, str(copy), accepted) if (copy / CONFIG).exists() else cls(accepted, accepted=accepted)


def _was_checked(spec: Spec, old: Spec) -> bool:
    """Going on from Megatron-LM's step concerns the whole recipe."""
    return spec.init_from.load != "all" and all(
        getattr(spec, name) == getattr(old, name) for name in ("init_from", "model", "megatron")
    )


def regain_base(spec: Spec, run: Run, recorded: lora_base.Files, report: ProgressCallback) -> None:
    """Fetch a LoRA run's base again. What is left of the old one stays until the new one has proved the same."""
    workshop = Run(run.path / ".regaining")
    try:
        Origin(spec, None, recorded).fetch(workshop, report)
    except StaffelError:
        committed.delete([workshop.path])
        raise
    committed.delete([run.init_from_dir])
    workshop.init_from_dir.rename(run.init_from_dir)
    committed.delete([workshop.path])


def _fetch_base(spec: Spec, into: Run, recorded: lora_base.Files, report: ProgressCallback) -> None:
    source = spec.init_from
    try:
        if source.load == "all":
            pretrained_model.share_origin(Run(Path(source.path or "")), into, report)
        else:
            Origin(spec, Parent.named_by(source)).fetch(into, report)
        found = lora_base.describe_files(into.init_from_dir, lora_base.file_names(into.init_from_dir))
        if name := lora_base.first_difference(found, recorded) or lora_base.size_damage(into.init_from_dir, recorded):
            raise InputError(f"That has changed since: {name}.")
    except StaffelError as error:
        raise InputError(
            f"{Run(Path(spec.run_dir)).init_from_dir} has lost the base of the adapters, "
            f"and {source.path} cannot replace "
            f"it. {error} Put a copy of the old one there."
        ) from None


def _take_over(source: Checkpoint, manifest: Manifest, draft: Path, report: ProgressCallback) -> None:
    if not source.path.is_dir():
        raise InputError(f"{source.path} has gone since this submit looked at it. Nothing was changed. Submit again.")
    link_or_copy(source.path, list(manifest.files), draft, report)
    # A run that has gone back, or another run at that path, has files of the same names and sizes.
    now = Manifest.read(source.path)
    is_same = now is not None and manifest.files.items() <= now.files.items()
    if fault := manifest.damage(draft, manifest.files, checksums=False) if is_same else "it is another checkpoint":
        committed.delete([draft])
        raise StorageError(f"{source.path} has changed while it was taken over ({fault}). Submit again.")


def _check_weights(spec: Spec, parent: Parent, findings: Findings) -> None:
    if (theirs := parent.submission.spec()).lora.rank:
        return findings.error(
            "init_from",
            f"{theirs.name} is a LoRA run, whose checkpoints hold only adapters. Go on with them by "
            "init_from.load=all, or start from what `staffel export --merged` makes of them.",
        )
    pairs = {
        f"model.{name}": (value, getattr(theirs.model, name))
        for name, value in vars(spec.model).items()
        if name not in _NOT_OF_THE_SHAPE
    }
    pairs |= {f"megatron.{it}": (spec.megatron.get(it), theirs.megatron.get(it)) for it in STRUCTURAL_MEGATRON_FIELDS}
    for key, (own, other) in pairs.items():
        if (own or None) != (other or None):
            findings.error(key, f"{key}={own}, and the weights of {theirs.name} have {other}. Leave it out.")
