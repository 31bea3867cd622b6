"""Changes one site's part of the personal settings. The rest of the file stays as it was typed."""

import itertools
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import yaml

from staffel.errors import InputError
from staffel.spec.findings import Findings
from staffel.spec.loading.layers import settings_path
from staffel.spec.loading.text_files import read_text
from staffel.spec.loading.yaml_documents import MAP_TAG, TEXT_TAG, Document, compose
from staffel.system import atomic


def update_settings(site: str, values: Mapping[str, str], *, default_site: str | None = None) -> Path:
    """Set a site's dotted keys, and return the file's path. An empty value removes its key.

    The site's part loses its comments, so the file is backed up first.
    """
    path, text, root = settings_path(), "", None
    if path.exists():
        # `Document.open` refuses a file that `submit` would refuse.
        root, text = Document.open(path, Findings()).root, read_text(path)
    root = root if isinstance(root, yaml.MappingNode) else yaml.MappingNode(MAP_TAG, [])
    for key, value in values.items():
        _put(root, [site, *key.split(".")], value)
    if default_site:
        _put(root, ["site"], default_site)
    whole = yaml.serialize(root, allow_unicode=True, width=1000)
    spliced = _splice(text, root, {site, *["site"] * bool(default_site)})
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(path.stat().st_mode) | 0o600 if path.exists() else 0o666
    if text:
        backup = _unused_backup_path(path)
        backup.touch(mode & 0o600)
        backup.write_bytes(path.read_bytes())
    with atomic.writing(path.resolve(), mode=mode) as file:
        file.write((spliced if _means_the_same(spliced, whole) else whole).encode())
    return path


def _unused_backup_path(path: Path) -> Path:
    """Return a backup name that no file has yet. Users keep their own copies under such names too."""
    names = (f"{path.name}.old{f'.{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(backup for backup in map(path.with_name, names) if not os.path.lexists(backup))


def _put(mapping: yaml.MappingNode, path: list[str], value: str) -> None:
    """Set the value at a path in a YAML mapping, or remove it if the value is empty."""
    # The file may spell the key with dots.
    mapping.value = [pair for pair in mapping.value if len(path) == 1 or pair[0].value != ".".join(path)]
    index = next((index for index, (name, _) in enumerate(mapping.value) if name.value == path[0]), None)
    name, old = mapping.value[index] if index is not None else (yaml.ScalarNode(TEXT_TAG, path[0]), None)
    new: yaml.Node = yaml.ScalarNode(TEXT_TAG, value)
    if path[1:]:
        # Copy the mapping, since another site may share it through a YAML alias.
        new = yaml.MappingNode(MAP_TAG, list(old.value) if isinstance(old, yaml.MappingNode) else [])
        _put(new, path[1:], value)
    pairs = [(name, new)] if value or path[1:] else []
    mapping.value[slice(index, index + 1) if index is not None else slice(len(mapping.value), None)] = pairs


def _splice(text: str, root: yaml.MappingNode, changed: set[str]) -> str:
    """Return the text with only the `changed` top-level keys written anew."""
    lines = [f"{line}\n" for line in text.splitlines()]
    starts = [name.start_mark.line if name.start_mark else len(lines) for name, _ in root.value]
    for pair, start, end in reversed(list(zip(root.value, starts, [*starts[1:], len(lines)], strict=True))):
        # Comments and blank lines just before the next key belong to that key.
        while end > start + 1 and lines[end - 1].startswith(("#", "\n")):
            end -= 1
        if pair[0].value in changed:
            lines[start:end] = [yaml.serialize(yaml.MappingNode(MAP_TAG, [pair]), allow_unicode=True, width=1000)]
    return "".join(lines)


def _means_the_same(spliced: str, whole: str) -> bool:
    """Return whether two texts hold the same values. A splice can break a file with anchors or in flow style."""
    with suppress(InputError):
        return _content(compose(spliced, "")[0]) == _content(compose(whole, "")[0])
    return False


def _content(node: yaml.Node | tuple[yaml.Node, yaml.Node] | None) -> object:
    inner = node.value if isinstance(node, yaml.Node) else node
    return [_content(child) for child in inner] if isinstance(inner, list | tuple) else inner
