"""Checks that all token files come from one tokenizer, and that it is the spec's."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from staffel.data.corpus.datasets import Dataset
from staffel.data.provenance import Provenance, TokenizerIdentity
from staffel.data.tokenfile import TokenFile
from staffel.data.tokenizer.files import canonical_name
from staffel.data.tokenizer.vocabulary import find_vocabulary
from staffel.errors import InputError, StorageError
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec

_FILES_A_SET, _DOCUMENTS_A_FILE = 4, 16
# People keep some ids spare, and round the size up.
_MOST_SPARE, _PADDING = 1.05, 1024


def check_vocabulary(
    spec: Spec, sets: Sequence[Dataset], findings: Findings, *, vouched: TokenizerIdentity | None = None
) -> TokenizerIdentity | None:
    """The tokenizer that the files record. `vouched` is one that an earlier submit has found to be `data.tokenizer`."""
    records = {shard.file.prefix: _record(shard.file, findings) for each in sets for shard in each.shards}
    made = {prefix: record for prefix, record in records.items() if record}
    # An export takes the user's chat template from the one that is returned.
    ranked = sorted(made, key=lambda prefix: not made[prefix].tokenizer.chat_template)
    first, identity = next(((prefix, made[prefix].tokenizer) for prefix in ranked), ("", None))
    if identity:
        _check_agreement(first, made, findings)
        is_vouched = vouched is not None and vouched.fingerprint == identity.fingerprint
        _check_against_spec(first, identity, spec, findings, is_vouched=is_vouched)
        _check_templates(sets, made, findings)
        if not spec.data.tokenizer and (unknown := [prefix for prefix in records if prefix not in made]):
            findings.warn(
                "data.sets",
                f"{unknown[0]} does not record its tokenizer. If it is {identity.name}, set data.tokenizer.",
            )
    eod = identity.eod if identity and spec.data.eod is None else spec.data.eod
    if eod is not None and eod >= spec.model.vocab and not identity:
        findings.error(("data.eod", "model.vocab"), f"data.eod={eod} is outside model.vocab={spec.model.vocab}.")
    elif eod is not None:
        for each in (each for each in sets if not each.has_examples):
            _check_ends(each.name, [it.file for it in each.shards if it.file.prefix not in made], eod, findings)
    _settle_eod(spec, vouched.eod if vouched and eod is None else eod, findings)
    return identity


def _settle_eod(spec: Spec, eod: int | None, findings: Findings) -> None:
    """The ranks take the id from the spec."""
    if not spec.train.needs_eod:
        return
    spec.data.eod, key = eod, "train.document_attention" if spec.train.document_attention else "train.eod_loss"
    if eod is None:
        text = f"{key} needs the id that ends a document, and no token file records it. Set data.eod."
        findings.error_unless_dry_run((key, "data.eod", "data.sets"), text)


def _record(file: TokenFile, findings: Findings) -> Provenance | None:
    try:
        return Provenance.read(file.prefix, file.fingerprint)
    except StorageError as error:
        findings.error("data.sets", str(error))
        return None


def _check_agreement(first: str, made: dict[str, Provenance], findings: Findings) -> None:
    ours = made[first].tokenizer
    for prefix, theirs in ((prefix, record.tokenizer) for prefix, record in made.items()):
        if theirs.fingerprint != ours.fingerprint:
            other = f"{'another ' * (theirs.name == ours.name)}{theirs.name}"
            difference = f"{first} was made with {ours.name}, and {prefix} with {other}, whose ids mean other tokens"
        elif theirs.eod != ours.eod:
            difference = f"documents end with id {ours.eod} in {first}, and with {theirs.eod} in {prefix}"
        else:
            continue
        return findings.error("data.sets", f"{difference}. Tokenise one of them again.")


def _check_against_spec(
    prefix: str, identity: TokenizerIdentity, spec: Spec, findings: Findings, *, is_vouched: bool
) -> None:
    made = f"{prefix} was made with {identity.name}"
    if identity.vocab > spec.model.vocab:
        findings.error("model.vocab", f"{made}, which has {identity.vocab:,} ids. Set model.vocab={identity.vocab}.")
    elif spec.model.vocab > identity.vocab * _MOST_SPARE + _PADDING and not spec.init_from.path:
        unused = f"{spec.model.vocab - identity.vocab:,} rows of the embedding would cost time and memory for nothing"
        findings.warn(
            "model.vocab", f"{made}, which has {identity.vocab:,} ids. {unused}. Set model.vocab={identity.vocab}."
        )
    if spec.data.eod not in (None, identity.eod):
        findings.error("data.eod", f"data.eod={spec.data.eod}, and {prefix}'s documents end with id {identity.eod}.")
    if not (declared := spec.data.tokenizer) or is_vouched:
        return
    # A file may have been replaced under its name.
    if (has_same_name := canonical_name(declared) == identity.name) and not Path(identity.name).is_absolute():
        return
    try:
        if find_vocabulary(declared).fingerprint != identity.fingerprint:
            now = f"{identity.name} has changed since {prefix} was made" if has_same_name else made
            findings.error("data.tokenizer", f"data.tokenizer={declared} is not the data's tokenizer: {now}.")
    except InputError as error:
        if not has_same_name:
            findings.error_unless_dry_run(
                "data.tokenizer", f"{made}, and data.tokenizer={declared} cannot be compared. {error}"
            )


def _check_templates(sets: Sequence[Dataset], made: dict[str, Provenance], findings: Findings) -> None:
    files = [(each.name, it.file.prefix) for each in sets if each.has_examples for it in each.shards]
    by_template = {made[prefix].tokenizer.chat_template: name for name, prefix in files if prefix in made}
    if len(names := list(by_template.values())) > 1:
        text = f"sets {names[0]} and {names[1]} were made with different chat templates. Tokenise one of them again."
        findings.error(("data.sets", "data.chat_template"), text)


def _check_ends(name: str, files: Sequence[TokenFile], eod: int, findings: Findings) -> None:
    sample = files[:: -(-len(files) // _FILES_A_SET) or 1]
    for file, ends in ((file, Counter(file.last_ids(_DOCUMENTS_A_FILE))) for file in sample):
        if eod in ends or not ends:
            continue
        if len(ends) == 1 and ends.total() >= _DOCUMENTS_A_FILE // 2:
            text = f"set {name}: the documents of {file.prefix} end with id {next(iter(ends))}, not {eod}."
            return findings.error("data.eod", f"{text} Correct data.eod, or leave the set out.")
        text = f"set {name}: the documents of {file.prefix} do not end with id {eod}."
        return findings.warn("data.eod", f"{text} Megatron's preprocess_data.py adds it only with --append-eod.")
