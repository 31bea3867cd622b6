"""The frozen weights under a LoRA run. They stay in its `origin`, and each checkpoint records which they were."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from staffel.errors import StorageError
from staffel.run.checkpoints.manifest import Files, describe
from staffel.run.directory import Run
from staffel.run.files.json_files import read_json
from staffel.system.atomic import write_json

# Settings and tokenizers get updates on the Hub, and the adapters do not depend on them.
_WEIGHTS = (".safetensors", ".bin", ".distcp")
_SOURCE = "source.json"


def names_in(origin: Path) -> list[str]:
    return sorted(path.name for path in origin.glob("*") if path.is_file())


def described(origin: Path, names: Iterable[str]) -> Files:
    """It reads the weights whole. Of the other files, only the names count."""
    return {name: describe(origin / name) if name.endswith(_WEIGHTS) else {} for name in names}


def loss(origin: Path, recorded: Files) -> str | None:
    """What shows without reading anything."""
    for name, facts in recorded.items():
        if not (origin / name).is_file():
            return f"{name} is missing"
        if facts and (size := (origin / name).stat().st_size) != facts["bytes"]:
            return f"{name} has {size} bytes, not {facts['bytes']}"
    return None


def difference(found: Files, recorded: Files) -> str | None:
    changed = [name for name in recorded | found if (found.get(name) or None) != (recorded.get(name) or None)]
    return changed[0] if changed else None


def require_same(run: Run, found: Files, recorded: Files) -> None:
    if name := difference(found, recorded):
        raise StorageError(
            f"{run.origin} is not the base that the adapters were trained on: {name} is missing or has changed. "
            "Delete that directory. `submit` and `staffel export` then fetch it anew."
        )


def note_name(origin: Path, name: str) -> None:
    """It goes along to branches, whose `init_from` names only their parent."""
    write_json(origin / _SOURCE, {"name": name})


def published_name(origin: Path) -> str | None:
    """The name or directory by which transformers knows it."""
    with suppress(OSError, StorageError):
        return read_json(origin / _SOURCE)["name"]
    return None
