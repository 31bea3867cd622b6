"""Writes the corpus that needs no download: Python's standard library as bytes, with each file as a document."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from staffel.data.corpus.sample_order import derive_seed
from staffel.data.tokenfile import TokenFile, write_token_file
from staffel.system.reuse import reusable

STDLIB = "python-stdlib"
END_OF_DOCUMENT = 256
# Tests, tables of code points and installed packages differ between machines, and are not what people write.
_EXCLUDED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}


@reusable
def write_stdlib(prefix: str) -> TokenFile:
    return write_token_file(prefix, _documents(), END_OF_DOCUMENT)


def _documents() -> Iterator[Any]:
    import numpy as np

    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.is_dir() and path.name not in _EXCLUDED]
    files = [*root.glob("*.py"), *(file for package in packages for file in package.glob("*.py"))]
    # The files are shuffled, so that a package's files are not neighbours.
    for file in sorted(files, key=lambda file: derive_seed(file.relative_to(root))):
        yield np.append(np.frombuffer(file.read_bytes(), np.uint8), END_OF_DOCUMENT).astype(np.uint16)
