"""Finds a spec's token files, and checks them against the spec before anything queues."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from staffel.data import builtin, corpus
from staffel.data.corpus import Shard, TokenSet, check_ids
from staffel.data.tokenfile import TokenFile, find_prefixes
from staffel.errors import InputError, StaffelError
from staffel.run.directory import Run
from staffel.spec.derive import BUILTIN
from staffel.spec.findings import Findings
from staffel.spec.schema import DataSet, Spec

# What is read of each set to check its ids. The ranks check every sample as they read it.
_SCAN_TOKENS = 1 << 24
_PROBE_TOKENS = 1 << 14


def survey(spec: Spec, findings: Findings, workshop: Path, kept: Mapping[str, list[TokenFile]]) -> list[TokenSet]:
    """The sets that could be opened. `kept` has the files of sets that are not to be looked up again.

    A built-in corpus that the run does not have yet is written into `workshop`.
    """
    found = []
    for group, data_sets in (("data.sets", spec.data.sets), ("validation.sets", spec.validation.sets)):
        for index, data_set in enumerate(data_sets):
            key = f"{group}.{index}.path"
            if not findings.usable((key, "data.root", "validation.split")):
                continue
            try:
                files = kept.get(data_set.name) or [
                    file for path in data_set.paths for file in _open(path, spec, workshop)
                ]
                found.append(_token_set(data_set, files, spec, trains=group == "data.sets"))
                _check(found[-1], spec, findings, key)
            except FileNotFoundError as missing:
                findings.absent(
                    (key, "data.root"),
                    f"set {data_set.name}: there are no .bin and .idx files at {missing.filename}. "
                    "Point the set's path, or data.root, at your corpus.",
                )
            except StaffelError as error:
                findings.error(key, f"set {data_set.name}: {error}")
    _check_distinct(found, findings)
    return found


def files_to_keep(spec: Spec, old: Spec, old_sets: list[TokenSet]) -> dict[str, list[TokenFile]]:
    """A directory of shards may have grown since. A set whose path is unchanged goes on with the shards it had."""
    old_paths = {each.name: each.paths for each in old.data.sets + old.validation.sets}
    files = {each.name: [shard.file for shard in each.shards] for each in old_sets}
    return {
        each.name: files[each.name]
        for each in spec.data.sets + spec.validation.sets
        if (each.paths, spec.data.root) == (old_paths.get(each.name), old.data.root)
        and not any(path.startswith(BUILTIN) for path in each.paths)
        and all(file.is_unchanged() for file in files[each.name])
    }


def moved(sets: list[TokenSet], source: Path, target: Path) -> list[TokenSet]:
    """The sets, with the files in directory `source` now in `target`."""
    return corpus.moved(sets, {str(path.with_suffix("")): str(target / path.stem) for path in source.glob("*.idx")})


def _open(path: str, spec: Spec, workshop: Path) -> list[TokenFile]:
    if path.startswith(BUILTIN):
        return [_open_builtin(path.removeprefix(BUILTIN), Run(Path(spec.run_dir)), workshop)]
    return [TokenFile.open(prefix) for prefix in find_prefixes(path, spec.data.root or "/")]


def _open_builtin(name: str, run: Run, workshop: Path) -> TokenFile:
    if name != builtin.STDLIB:
        raise InputError(f"there is no built-in corpus {name}. Use {BUILTIN}{builtin.STDLIB}.")
    # The run keeps its copy, so that a newer Python does not change its data.
    kept = run.own_data / name
    return (
        TokenFile.open(str(kept)) if kept.with_suffix(".idx").exists() else builtin.write_stdlib(str(workshop / name))
    )


def _token_set(data_set: DataSet, files: list[TokenFile], spec: Spec, *, trains: bool) -> TokenSet:
    files = list({file.prefix: file for file in files if file.tokens}.values())
    if not trains:
        return TokenSet(data_set.name, None, [Shard(file, 0, file.tokens) for file in files])
    shards = [Shard.cut(file, spec.validation.split) for file in files]
    size = float(sum(shard.train_end for shard in shards))
    return TokenSet(data_set.name, size if data_set.weight is None else data_set.weight, shards)


def _check(token_set: TokenSet, spec: Spec, findings: Findings, key: str) -> None:
    if not findings.usable(("model.seq", "model.vocab")):
        return
    name, seq = token_set.name, spec.model.seq
    training, validation = token_set.training(seq), token_set.validation(seq)
    holds_out = spec.validation.split[1] if isinstance(spec.validation.split, list) else spec.validation.split
    if token_set.weight is not None and not training.windows:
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


def _check_distinct(sets: list[TokenSet], findings: Findings) -> None:
    """A shard that comes twice is trained on twice an epoch, or validated on after it was trained on."""
    files = [shard.file for each in sets for shard in each.shards]
    counts = Counter(file.fingerprint for file in files)
    if repeated := next((fingerprint for fingerprint, count in counts.items() if count > 1), None):
        first, second, *_ = [file.prefix for file in files if file.fingerprint == repeated]
        findings.error(
            ("data.sets", "validation.sets"),
            f"{first} and {second} hold the same tokens. List each shard once, in one set.",
        )
