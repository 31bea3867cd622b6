"""Finds a spec's token files, and checks them against the spec before anything queues."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from staffel.data.corpus import builtin, datasets
from staffel.data.corpus.datasets import Dataset, Shard
from staffel.data.corpus.packing import PackedExamples
from staffel.data.tokenfile import TokenFile, check_ids, find_prefixes
from staffel.errors import InputError, StaffelError
from staffel.models.training_rules import validate
from staffel.run.directory import Run
from staffel.spec import batch_ramp
from staffel.spec.findings import Findings
from staffel.spec.loading.derive import BUILTIN, names_examples
from staffel.spec.schema.trainer import DataSet, Spec
from staffel.workloads.megatron.data.held_out import Split
from staffel.workloads.megatron.data.sortedness import warn_if_sorted
from staffel.workloads.megatron.data.validation_leak import check_overlap

# What is read of each set to check its ids. The ranks check every sample as they read it.
_SCAN_TOKENS = 1 << 24
_PROBE_TOKENS = 1 << 14


def survey(
    spec: Spec, findings: Findings, workshop: Path, kept: Mapping[str, list[TokenFile]], split: Split
) -> list[Dataset]:
    """The sets that could be opened. `kept` has the files of sets that are not to be looked up again.

    A built-in corpus or examples that the run does not have yet are written into `workshop`. The spec gets the keys
    that follow from the data.
    """
    found = []
    for group, data_sets in (("data.sets", spec.data.sets), ("validation.sets", spec.validation.sets)):
        for index, data_set in enumerate(data_sets):
            key = f"{group}.{index}.path"
            if not findings.is_usable((key, "data.root", "validation.split")):
                continue
            try:
                if not (files := _files(data_set, spec, workshop, kept.get(data_set.name), findings, key)):
                    continue
                found.append(_token_set(data_set, files, spec, split if group == "data.sets" else None))
                _check(found[-1], spec, split, findings, key)
            except FileNotFoundError as missing:
                findings.error_unless_dry_run(
                    (key, "data.root"),
                    f"set {data_set.name}: there are no .bin and .idx files at {missing.filename}. "
                    "Point the set's path, or data.root, at your corpus.",
                )
            except StaffelError as error:
                findings.error(key, f"set {data_set.name}: {error}")
    _check_distinct(found, findings)
    _check_something_is_validated(spec, found, split, findings)
    if not findings.errors:
        check_overlap(found, split.known_files, findings)
        warn_if_sorted(found, split.known_files, findings)
    _settle(spec, found, findings)
    return found


def files_to_keep(spec: Spec, old: Spec, old_sets: list[Dataset]) -> dict[str, list[TokenFile]]:
    """A directory of shards may have grown since. A set whose path is unchanged goes on with the shards it had."""
    old_paths = {each.name: each.paths for each in old.data.sets + old.validation.sets}
    files = {each.name: [shard.file for shard in each.shards] for each in old_sets}
    return {
        each.name: files[each.name]
        for each in spec.data.sets + spec.validation.sets
        if (each.paths, spec.data.root) == (old_paths.get(each.name), old.data.root)
        and not any(path.startswith(BUILTIN) for path in each.paths)
        and (
            spec.data.chat_template == old.data.chat_template or not any(names_examples(it, spec) for it in each.paths)
        )
        and all(file.is_unchanged() for file in files[each.name])
    }


def moved(sets: list[Dataset], source: Path, target: Path) -> list[Dataset]:
    """The sets, with the files in directory `source` now in `target`."""
    return datasets.with_moved_files(
        sets, {str(path.with_suffix("")): str(target / path.stem) for path in source.glob("*.idx")}
    )


def _files(
    data_set: DataSet, spec: Spec, workshop: Path, kept: list[TokenFile] | None, findings: Findings, key: str
) -> list[TokenFile]:
    """Nothing, if `findings` has the reason."""
    raw = [path for path in data_set.paths if names_examples(path, spec)]
    files = kept or [file for path in data_set.paths if path not in raw for file in _open(path, spec, workshop)]
    if not raw:
        return files
    # It needs numpy and Jinja's sandbox, which a dry run otherwise does without.
    from staffel.workloads.megatron.data.chat_examples import adopted, open_examples

    if kept:
        return [adopted(file, spec, workshop) for file in kept]
    made = [open_examples(path, spec, workshop, findings, key) for path in raw]
    return [*files, *filter(None, made)] if all(made) else []


def _settle(spec: Spec, sets: list[Dataset], findings: Findings) -> None:
    train, has_examples = spec.train, any(each.has_examples for each in sets)
    train.document_attention |= has_examples
    if train.epochs and findings.is_usable(("model.seq", "train.global_batch")):
        sizes = [each.training(spec.model.seq).windows for each in sets if each.weight is not None]
        if len(sizes) == len(spec.data.sets) and any(sizes):
            train.tokens = max(1, math.ceil(round(train.epochs * sum(sizes), 6))) * spec.model.seq
            train.steps = batch_ramp.steps_between(spec, 0, train.tokens)
        elif not findings.errors:
            findings.warn("train.epochs", f"without the data, train.epochs is taken as {train.steps:,} steps.")
    if has_examples or train.epochs:
        validate(spec, findings)


def _open(path: str, spec: Spec, workshop: Path) -> list[TokenFile]:
    if path.startswith(BUILTIN):
        return [_open_builtin(path.removeprefix(BUILTIN), Run(Path(spec.run_dir)), workshop)]
    return [TokenFile.open(prefix) for prefix in find_prefixes(path, spec.data.root or "/")]


def _open_builtin(name: str, run: Run, workshop: Path) -> TokenFile:
    if name != builtin.STDLIB:
        raise InputError(f"there is no built-in corpus {name}. Use {BUILTIN}{builtin.STDLIB}.")
    # The run keeps its copy, so that a newer Python does not change its data.
    kept = run.data_dir / name
    return (
        TokenFile.open(str(kept)) if kept.with_suffix(".idx").exists() else builtin.write_stdlib(str(workshop / name))
    )


def _token_set(data_set: DataSet, files: list[TokenFile], spec: Spec, split: Split | None) -> Dataset:
    """Without a `split`, the set is only validated on."""
    files = list({file.prefix: file for file in files if file.tokens}.values())
    if len(kinds := {file.has_examples: file.prefix for file in files}) > 1:
        raise InputError(f"{kinds[True]} holds examples, and {kinds[False]} plain text. Give each a set of its own.")
    if not split:
        return Dataset(data_set.name, None, [Shard(file, 0, file.tokens) for file in files])
    shards = split.shards(files)
    size = float(sum(end - start for shard in shards for start, end in shard.training_spans))
    if True in kinds and spec.model.seq:
        # With its padding, so that sets without weights end their epochs together.
        size = float(Dataset("", None, shards).training(spec.model.seq).windows * spec.model.seq)
    return Dataset(data_set.name, size if data_set.weight is None else data_set.weight, shards)


def _check(token_set: Dataset, spec: Spec, split: Split, findings: Findings, key: str) -> None:
    if not findings.is_usable(("model.seq", "model.vocab")):
        return
    name, seq = token_set.name, spec.model.seq
    training, validation = token_set.training(seq), token_set.validation(seq)
    holds_out = spec.validation.split[1] if isinstance(spec.validation.split, list) else spec.validation.split
    holds_out = holds_out and not split.is_trained_on_whole(token_set)
    if isinstance(training, PackedExamples) and isinstance(validation, PackedExamples):
        _check_examples(token_set, training, validation, spec, findings, key)
    elif token_set.weight is not None and not training.windows:
        findings.error(
            key, f"set {name} has {training.tokens} tokens to train on, and one sample takes {seq + 1}. Remove it."
        )
    elif spec.validation.every_steps and (holds_out or token_set.weight is None) and not validation.windows:
        findings.error(
            (key, "validation.split"),
            f"set {name} has {validation.tokens} tokens for validation, and one sample takes {seq + 1}. "
            "Raise validation.split, or turn validation off with validation.every_steps=0.",
        )
    try:
        for shard in token_set.shards:
            _scan_ids(shard.file, spec.model.vocab, _SCAN_TOKENS // len(token_set.shards))
    except InputError as error:
        findings.error((key, "model.vocab"), f"set {name}: {error}")


def _check_examples(
    token_set: Dataset, training: PackedExamples, held_out: PackedExamples, spec: Spec, findings: Findings, key: str
) -> None:
    too_long, longest = training.too_long + held_out.too_long, max(training.longest, held_out.longest)
    name, fitting = f"set {token_set.name}", training.count + held_out.count
    text = f"{name}: {too_long:,} of {too_long + fitting:,} examples do not fit model.seq={spec.model.seq}"
    if too_long and not (spec.data.skip_long and fitting):
        leave_out = ", or leave them out with data.skip_long=true" * bool(fitting)
        return findings.error(("model.seq", key), f"{text}. The longest needs {longest - 1}. Raise it{leave_out}.")
    if too_long:
        findings.warn("data.skip_long", f"{text}, and are left out.")
    holds_out = any(shard.holds_out for shard in token_set.shards)
    if token_set.weight is not None and not training.count:
        findings.error((key, "validation.split"), f"{name} has no example to train on. Lower validation.split.")
    elif spec.validation.every_steps and holds_out and not held_out.count:
        findings.warn((key, "validation.split"), f"{name} has no example left to validate on. Raise validation.split.")


def _check_something_is_validated(spec: Spec, sets: list[Dataset], split: Split, findings: Findings) -> None:
    wants_holdout = spec.validation.every_steps and spec.validation.split and not spec.validation.sets
    if (
        wants_holdout
        and split.began_without_validation
        and sets
        and all(split.is_trained_on_whole(each) for each in sets)
    ):
        findings.error(
            ("validation.every_steps", "validation.split"),
            "the run began with validation off, so it trains on all of its data and has nothing held out. "
            "Name other data in validation.sets, or set validation.every_steps=0.",
        )


def _scan_ids(file: TokenFile, vocab: int, budget_tokens: int) -> None:
    import numpy as np

    limits = np.iinfo(file.dtype)
    if limits.min == 0 and limits.max < vocab:
        return
    if file.tokens <= max(budget_tokens, _PROBE_TOKENS):
        check_ids(file.read(0, file.tokens), file, vocab)
        return
    for start in np.linspace(0, file.tokens - _PROBE_TOKENS, max(2, min(64, budget_tokens // _PROBE_TOKENS))):
        check_ids(file.read(int(start), _PROBE_TOKENS), file, vocab)


def _check_distinct(sets: list[Dataset], findings: Findings) -> None:
    """A shard that comes twice is trained on twice an epoch, or validated on after it was trained on."""
    files = [shard.file for each in sets for shard in each.shards]
    counts = Counter(file.fingerprint for file in files)
    if repeated := next((fingerprint for fingerprint, count in counts.items() if count > 1), None):
        first, second, *_ = [file.prefix for file in files if file.fingerprint == repeated]
        findings.error(
            ("data.sets", "validation.sets"),
            f"{first} and {second} hold the same tokens. List each shard once, in one set.",
        )
