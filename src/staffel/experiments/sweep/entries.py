"""Reads what a sweep varies: the values on its command line, and the entries of a YAML file."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from staffel.errors import InputError
from staffel.spec.findings import Findings, display_path
from staffel.spec.loading.text_files import LOOKALIKE, character_hint, read_text, truncated
from staffel.spec.loading.yaml_documents import NULL_TAG, Document, compose

MAX_RUNS = 1000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,79}")
# A quoted text, an escaped comma, or any one character. A quote within a word, as in `it's`, opens nothing.
_PIECE = re.compile(r"""(?<![^\s,\[{:])(?:"[^"]*"|'[^']*')|\\,|.""", re.DOTALL)
_EXAMPLE = "Begin each run with a dash, as in `- {name: high, optim.lr: 3e-3}`."


@dataclass(frozen=True)
class Entry:
    """The overrides that set one run apart from the others."""

    overrides: list[str]  # As `KEY=VALUE`.
    name: str | None = None  # Unset: the run is named after its overrides.
    unnamed: list[str] = field(default_factory=list)  # Those of the overrides that `name` does not stand for.
    places: Mapping[str, str] = field(default_factory=dict)  # The file and line of each key that a file has set.


def key_of(override: str) -> str:
    """Return an override's key in its plain spelling: `+data.sets[0].weight=2` gives `data.sets.0.weight`."""
    return re.sub(r"\[(\w+)\]", r".\1", override.partition("=")[0].lstrip("+"))


def read_request(words: Sequence[str], file: Path | None = None) -> tuple[list[Entry], list[str]]:
    """Return the entries and the fixed overrides of a command line. Each entry of `file` meets each combination."""
    choices: dict[str, list[str]] = {}
    for word in words:
        key, (_, equals, text) = key_of(word), word.partition("=")
        if not key or not equals:
            advice = f"Write key=a,b with no spaces.{character_hint(word, LOOKALIKE)}"
            raise InputError(f"`{truncated(word)}` is not an override. {advice}")
        if key in choices:
            raise InputError(f"{key} is given twice. Give all of its values at once, as {key}=a,b.")
        values = split_values(text)
        if len(values) > 1 and not all(values):
            raise InputError(f"`{truncated(word)}` has an empty value. Leave no space after a comma.")
        choices[key] = [f"{key}={value}" for value in values]
    axes = [list(dict.fromkeys(overrides)) for overrides in choices.values() if len(overrides) > 1]
    listed = read_entries(file) if file else [Entry([])]
    if twice := sorted({key for entry in listed for key in entry.places if len(choices.get(key, ())) > 1}):
        raise InputError(f"{twice[0]} is varied both in {file} and on the command line. Vary it in one place.")
    check_count(len(listed) * math.prod(map(len, axes)))
    entries = [
        Entry([*entry.overrides, *combination], entry.name, list(combination), entry.places)
        for entry in listed
        for combination in itertools.product(*axes)
    ]
    return entries, [overrides[0] for overrides in choices.values() if len(overrides) == 1]


def check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"That makes {runs:,} runs, and a sweep holds at most {MAX_RUNS:,}. Vary fewer keys at once.")


def split_values(text: str) -> list[str]:
    r"""Split at the commas outside brackets, braces and quotes. `\,` is a comma within a value."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth = max(0, depth + (piece in ("[", "{")) - (piece in ("]", "}")))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += "," if piece == "\\," else piece
    return [value.strip() for value in values] if len(values) > 1 else values


def read_entries(path: Path) -> list[Entry]:
    """Return the entries of a YAML list. Each holds keys as a spec does, and may have a `name`."""
    source, findings = display_path(path), Findings()
    if not path.is_file():
        raise InputError(f"{source} is not a file. Name a YAML file that lists the runs.")
    text = read_text(path)
    root, _ = compose(text, source)
    if not isinstance(root, yaml.SequenceNode) or not root.value:
        raise InputError(f"{source} is not a list of runs. {_EXAMPLE}{character_hint(text, LOOKALIKE)}")
    document = Document(source, root, findings)
    entries, names = [], dict[str, str]()
    for node in root.value:
        if not isinstance(node, yaml.MappingNode):
            findings.error_at(document.place(node), f"a run takes `key: value` pairs. {_EXAMPLE}")
            continue
        found = {key: (value, place) for key, value, place in _leaves(document, node)}
        name, place = found.pop("name", (None, ""))
        if name is not None and not _NAME.fullmatch(name):
            advice = "Use up to 80 letters, digits and `_.+-`, and begin with a letter or a digit."
            findings.error_at(place, f"{truncated(name)!r} cannot name a run. {advice}")
        elif name in names:
            findings.error_at(place, f"{name} already names the run at {names[name]}. Choose another name.")
        elif name:
            names[name] = place
        overrides = [f"{key}={value}" for key, (value, _) in found.items()]
        entries.append(Entry(overrides, name, places={key: place for key, (_, place) in found.items()}))
    findings.refuse_if_errors()
    return entries


def _leaves(document: Document, node: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yield the dotted key, the value as an override spells it, and the place of each scalar and list."""
    for name, value, place in document.entries(node):
        if "=" in name:
            document.findings.error_at(place, f"{truncated(name)} is not a key. In a file, write `key: value`.")
        elif isinstance(value, yaml.MappingNode):
            yield from _leaves(document, value, f"{prefix}{name}.")
        else:
            is_text = isinstance(value, yaml.ScalarNode) and value.tag != NULL_TAG
            yield key_of(prefix + name), value.value if is_text else _on_one_line(document, value), place


def _on_one_line(document: Document, node: yaml.Node) -> str:
    if isinstance(node, yaml.SequenceNode):
        return f"[{', '.join(_on_one_line(document, child) for child in node.value)}]"
    if isinstance(node, yaml.MappingNode):
        pairs = {name: _on_one_line(document, child) for name, child, _ in document.entries(node)}
        return f"{{{', '.join(f'{_quoted(name)}: {value}' for name, value in pairs.items())}}}"
    return "null" if node.tag == NULL_TAG else _quoted(node.value)


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z0-9_./][A-Za-z0-9_./+-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)
