"""Cuts a file of raw text into blocks of records, and takes each record's text out of it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from staffel.bundled.extras import library
from staffel.data.chat.conversations import TOO_DEEP, is_unicode
from staffel.data.chat.record_layouts import is_example, is_field
from staffel.data.tokenize.fields import choose_field, find_field, no_such_field, text_fields
from staffel.data.tokenize.formats import (
    PARQUET_ROWS,
    Broken,
    Record,
    array_records,
    csv_records,
    parquet_file,
    parquet_records,
)
from staffel.data.tokenize.inputs import Format, as_text, format_of
from staffel.errors import InputError, StaffelError

BLOCK_CHARACTERS = 1 << 18
EXAMPLE = "example"
# A tokenizer takes about a hundred bytes of memory for each character of the document that it works on.
_TEXT_CHARACTERS = 1 << 22
_LINE_CHARACTERS = 1 << 27
_SAMPLE_RECORDS = 100
_INDENTED_OBJECT = re.compile(r"\s*\{\s*\n")
_NOT_TEXT = Broken("it holds a NUL character, as an archive does, or UTF-16 without a byte-order mark")


@dataclass(frozen=True)
class Block:
    path: Path
    record_noun: str  # What a message calls a record of this file: "line", "row" or "record".
    records: list[Record]
    field: str | None  # The field that holds the text, if the records are JSON.
    read_bytes: int  # How far the file has been read.

    @property
    def ends_broken(self) -> bool:
        return isinstance(self.records[-1][1], Broken)


class Reader:
    """`unit` is what a document is in a text file: `file`, `paragraph` or `line`. With `EXAMPLE`, records are JSON."""

    def __init__(self, path: Path, field: str | None, unit: str) -> None:
        self.field = field  # As found, once there is a block.
        self._record_noun = "line"
        self._path, self._unit = path, unit

    def blocks(self, after: int = 0) -> Iterator[Block]:
        """From the record after that number on. A broken one ends its block, since to get past it may take long."""
        with self._path.open("rb") as file:
            is_json, records = self._open(file)
            field = self.field if is_json else None
            block: list[Record] = []
            size = 0
            for record in records:
                if record[0] <= after:
                    continue
                block.append(record)
                size += 16 + (len(record[1]) if isinstance(record[1], str | bytes) else 0)
                if size >= BLOCK_CHARACTERS or isinstance(record[1], Broken):
                    yield Block(self._path, self._record_noun, block, field, 0 if file.closed else file.tell())
                    block, size = [], 0
            if block:
                yield Block(self._path, self._record_noun, block, field, self._path.stat().st_size)

    def _open(self, file: Any) -> tuple[bool, Iterator[Record]]:
        """Return whether the records are JSON, and the records."""
        try:
            kind = format_of(self._path)
            self._record_noun = {"parquet": "row", "array": "record"}.get(kind, "line")
            if self._unit == EXAMPLE:
                return True, self._json_records(file, kind)
            if kind == "text":
                self.field = None
                return False, _documents(_to_the_damage(_lines(as_text(file))), self._unit)
            self._refuse_examples()
            if kind == "parquet":
                return False, _to_the_damage(self._rows(file))
            self.field = choose_field(self._path, self._sample(kind), self.field, is_csv=kind == "csv")
            return True, self._json_records(file, kind)
        except Exception as error:
            return False, iter([(1, _damage(error))])

    def _json_records(self, file: Any, kind: Format) -> Iterator[Record]:
        if kind == "parquet":
            return _to_the_damage(parquet_records(file, is_field if self._unit == EXAMPLE else bool))
        if kind in ("array", "csv"):
            read = array_records if kind == "array" else csv_records
            return _to_the_damage(read(as_text(file), _LINE_CHARACTERS))
        if kind == "jsonl":
            self._refuse_indented_object()
        lines = _to_the_damage(_lines(as_text(file)))
        return (each for each in lines if not isinstance(each[1], str) or not each[1].isspace())

    def _refuse_indented_object(self) -> None:
        with self._path.open("rb") as file:
            if _INDENTED_OBJECT.match(as_text(file).readline(200)):
                raise InputError(
                    f"{self._path} is one JSON value, and neither JSON Lines nor an array. "
                    "`jq -c .` gives one object a line, and `jq -c '.data[]'` one for each element of a field `data`."
                )

    def _refuse_examples(self) -> None:
        """Without this, a file of chats that follows one of plain text would give one of its fields."""
        if not self.field and holds_examples(self._path):
            raise InputError(
                f"{self._path} is instruction data, and the first file is plain text. "
                "Tokenise the two kinds apart, or take one text of each record with --field."
            )

    def _sample(self, kind: Format) -> list[Any]:
        """Return the first records, up to one that has the field for certain."""
        sample = []
        with self._path.open("rb") as file:
            for _, content in itertools.islice(self._json_records(file, kind), _SAMPLE_RECORDS):
                if isinstance(content, Broken) and kind != "csv":
                    break
                with suppress(RecursionError):
                    names = dict(text_fields(record := json_of(content)))
                    sample.append(record)
                    if (self.field or "text") in names:
                        break
        return sample

    def _rows(self, file: Any) -> Iterator[Record]:
        arrow, table = library("pyarrow"), parquet_file(file)
        columns = [table.schema.column(index) for index in range(len(table.schema))]
        flat = [each.path for each in columns if each.physical_type == "BYTE_ARRAY" and not each.max_repetition_level]
        field = find_field(flat, self.field)
        if not self.field and (not field or "role" in flat):
            field = choose_field(self._path, self._sample("parquet"), None)
        if field not in flat:
            raise no_such_field(self._path, flat, self.field)
        self.field, number = field, 0
        for batch in table.iter_batches(PARQUET_ROWS, columns=[self.field], use_threads=False):
            rows = arrow.Table.from_batches([batch])
            while self.field not in rows.column_names:
                rows = rows.flatten()
            for value in rows[self.field].cast(arrow.large_binary()).to_pylist():
                yield (number := number + 1), _too_long("bytes") if len(value or "") >= _LINE_CHARACTERS else value


def holds_examples(path: Path) -> bool:
    """Whether a file is instruction data, by its first records."""
    for block in itertools.islice(Reader(path, None, EXAMPLE).blocks(), 1):
        return any(is_example(json_of(content)) for _, content in block.records[:_SAMPLE_RECORDS])
    return False


def json_of(content: str | bytes | Broken | None) -> Any:
    """Or what is broken about it."""
    try:
        return json.loads(content.lstrip("\ufeff"), strict=False) if isinstance(content, str) else content
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return _NOT_TEXT if "\0" in error.doc else Broken(f"it is not JSON ({fault})")
    except ValueError:
        return Broken("it holds a number with too many digits")
    except RecursionError:
        return Broken(TOO_DEEP)


def text_of(content: str | bytes | Broken | None, field: str | None) -> str | Broken:
    """A null counts as an empty document."""
    value: Any = content
    if isinstance(content, bytes):
        value = content.decode(errors="surrogateescape")
    elif field and isinstance(content, str) and not isinstance(value := json_of(content), Broken):
        try:
            for name in [field] if field in value else field.split("."):
                value = value[name]
        except (KeyError, TypeError):
            return Broken(f"it has no field `{field}`")
    if value is None or isinstance(value, Broken):
        return value or ""
    if not isinstance(value, str):
        return Broken(f"its field `{field}` is not text")
    return value if is_unicode(value) else Broken("it is not valid UTF-8")


def _lines(text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(_LINE_CHARACTERS), ""), 1):
        is_whole = len(line) < _LINE_CHARACTERS
        yield number, line if is_whole else _too_long("characters")
        while not is_whole and line and not line.endswith("\n"):
            line = text.readline(BLOCK_CHARACTERS)


def _too_long(unit: str) -> Broken:
    return Broken(f"it is longer than {_LINE_CHARACTERS:,} {unit}")


def _documents(lines: Iterable[Record], unit: str) -> Iterator[Record]:
    """Each comes under the number of its last line."""
    held: list[str] = []
    size = last = 0

    def document() -> str:
        return "".join(held) if unit == "file" else "".join(held).removesuffix("\n")

    for number, line in lines:
        line = _NOT_TEXT if isinstance(line, str) and "\0" in line else text_of(line, None)
        is_gap = isinstance(line, Broken) or (unit != "file" and line.isspace())
        if held and (is_gap or unit == "line" or size >= _TEXT_CHARACTERS):
            yield last, document()
            held, size = [], 0
        if isinstance(line, Broken):
            yield number, line
        elif not is_gap:
            held.append(line)
            size, last = size + len(line), number
    if held:
        yield last, document()


def _to_the_damage(records: Iterator[Record]) -> Iterator[Record]:
    """All that follows the damage in a packed file counts as one broken record."""
    number = 0
    try:
        for number, content in records:
            yield number, content
    except Exception as error:
        yield number + 1, _damage(error)


def _damage(error: Exception) -> Broken:
    """Each decompressor has exceptions of its own. A failing disk is no damage, and must not be skipped."""
    if isinstance(error, StaffelError | MemoryError) or (isinstance(error, OSError) and error.errno):
        raise error
    return Broken(f"from here on, the file is damaged or cut short ({str(error).rstrip('.')})")
