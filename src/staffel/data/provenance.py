"""Reads and writes PREFIX.staffel.json, which records the tokenizer and the inputs that made a token file."""

import dataclasses
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.errors import StorageError
from staffel.run.directory import Submission
from staffel.run.files.json_files import read_json
from staffel.system.atomic import write_json

FORMAT = 1
SUFFIX = ".staffel.json"
COUNTS = ("documents", "tokens", "skipped", "empty", "special_tokens", "unknown_tokens")
# A record may hold a chat template of 1 MiB, with each character escaped.
_MAX_BYTES = 8 << 20
_MAX_SHARDS = 1_000_000
# This field of the tokenizer is stored outside its object, where an older release ignores it.
_READS_SPECIAL_TOKENS = "reads_special_tokens"


@dataclass(frozen=True)
class StoredTokenizerIdentity:
    """What a submission stores of a tokenizer. It must get no new field, since a run's frozen code would fail on it."""

    name: str
    kind: str
    fingerprint: str
    vocab: int
    eod: int
    bos: int | None
    chat_template: str | None = None  # The user's own template, if examples were rendered with one.


@dataclass(frozen=True)
class TokenizerIdentity(StoredTokenizerIdentity):
    """Identifies a tokenizer, together with the options that it was used with."""

    reads_special_tokens: bool = True  # Whether a special token's spelling in a text gives that token.

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "TokenizerIdentity":
        """Read a stored identity. By default, every library but SentencePiece reads special tokens in a text."""
        return cls(**{"reads_special_tokens": content["kind"] != "sentencepiece", **content})

    def stored_json(self) -> dict[str, Any]:
        """Return the fields that every release of Staffel knows."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(StoredTokenizerIdentity)}


@dataclass(frozen=True)
class Provenance:
    """The record of how a token file was made."""

    tokenizer: TokenizerIdentity
    fingerprint: str  # The token file's fingerprint. If that differs, the record is left from an earlier file.
    recipe: str  # A digest of the inputs and settings.
    documents: int
    tokens: int
    skipped: int  # The broken records that were left out.
    empty: int  # The records without a text or an answer.
    shards: int | None = None  # The number of shards in the corpus, if the file is one of them.
    special_tokens: int = 0  # How often the documents spell a special token.
    unknown_tokens: int = 0

    def write(self, prefix: str) -> None:
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        content[_READS_SPECIAL_TOKENS] = content["tokenizer"].pop(_READS_SPECIAL_TOKENS)
        write_json(Path(prefix + SUFFIX), content)

    @classmethod
    def read(cls, prefix: str, fingerprint: str | None) -> "Provenance | None":
        """Return the record at the prefix, or None if there is none or it does not match a given `fingerprint`."""
        try:
            path = Path(prefix + SUFFIX)
            if path.stat().st_size > _MAX_BYTES or not path.is_file():
                raise StorageError(f"{path} is not a plain file of up to {_MAX_BYTES >> 20} MiB. Delete it.")
            content = read_json(path)
            known = {field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content}
            if _READS_SPECIAL_TOKENS in content:
                known["tokenizer"][_READS_SPECIAL_TOKENS] = content[_READS_SPECIAL_TOKENS]
            record = cls(TokenizerIdentity.from_json(known.pop("tokenizer")), **known)
        except FileNotFoundError:
            return None
        except (KeyError, TypeError):
            raise StorageError(f"{prefix}{SUFFIX} is damaged. Delete it, and set data.tokenizer yourself.") from None
        return record if fingerprint in (None, record.fingerprint) else None


def total_counts(records: Collection[Provenance]) -> dict[str, Any]:
    """Return the sum of each of the records' `COUNTS`."""
    return {name: sum(getattr(record, name) for record in records) for name in COUNTS}


def planned_shards(directory: Path, shard: str | None) -> list[str]:
    """Return the names of all shards that `staffel tokenize --slurm` makes in a directory, if it makes any.

    `shard` is the prefix of an existing shard. Until the first shard is made, only `plan.json` tells their number.
    """
    count = None
    with suppress(OSError, StorageError, LookupError, TypeError):
        if record := shard and Provenance.read(shard, None):
            count = record.shards
        elif (plan := directory / ".jobs" / "plan.json").is_file():
            count = len(read_json(plan)["orders"])
    return [f"{number:05}" for number in range(count)] if isinstance(count, int) and count <= _MAX_SHARDS else []


def recorded_tokenizer(submission: Submission) -> TokenizerIdentity | None:
    """Return the tokenizer of a submission's token files, if it is known."""
    return TokenizerIdentity.from_json(submission.read("tokenizer")) if submission.has("tokenizer") else None
