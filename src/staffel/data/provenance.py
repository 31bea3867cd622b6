"""PREFIX.staffel.json: which tokenizer made a token file, and from what."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from staffel.errors import StorageError
from staffel.run.directory import read_json, write_json

FORMAT = 1
SUFFIX = ".staffel.json"
# A record may hold a chat template of 1 MiB, with each character escaped.
_MOST_BYTES = 8 << 20
_MOST_SHARDS = 1_000_000


@dataclass(frozen=True)
class Identity:
    name: str
    kind: str
    fingerprint: str
    vocab: int
    eod: int
    bos: int | None
    chat_template: str | None = None  # The user's, if examples were rendered with one.


@dataclass(frozen=True)
class Provenance:
    tokenizer: Identity
    fingerprint: str  # The token file's. With another one, this record is left from an earlier file.
    recipe: str  # A digest of the inputs and settings.
    documents: int
    tokens: int
    skipped: int
    empty: int
    shards: int | None = None  # How many were made together with it.

    def write(self, prefix: str) -> None:
        write_json(Path(prefix + SUFFIX), {"format": FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def read(cls, prefix: str, fingerprint: str | None) -> "Provenance | None":
        """Without a fingerprint, that of whichever file it was written for."""
        try:
            path = Path(prefix + SUFFIX)
            if path.stat().st_size > _MOST_BYTES or not path.is_file():
                raise StorageError(f"{path} is not a plain file of up to {_MOST_BYTES >> 20} MiB. Delete it.")
            content = read_json(path)
            known = {field.name: content[field.name] for field in dataclasses.fields(cls)}
            found = cls(Identity(**known.pop("tokenizer")), **known)
        except FileNotFoundError:
            return None
        except (KeyError, TypeError):
            raise StorageError(f"{prefix}{SUFFIX} is damaged. Delete it, and set data.tokenizer yourself.") from None
        return found if fingerprint in (None, found.fingerprint) else None


def planned_shards(directory: Path, shard: str | None) -> list[str]:
    """Return the names of all shards that `staffel tokenize --slurm` makes in a directory, or none for another one.

    `shard` is the prefix of one that is there. Until the first is made, only the jobs' plan tells their number.
    """
    count = None
    with suppress(OSError, StorageError, LookupError, TypeError):
        if record := shard and Provenance.read(shard, None):
            count = record.shards
        elif (plan := directory / ".jobs" / "plan.json").is_file():
            count = len(read_json(plan)["orders"])
    return [f"{number:05}" for number in range(count)] if isinstance(count, int) and count <= _MOST_SHARDS else []
