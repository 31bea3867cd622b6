import tarfile
from pathlib import Path

import pytest

from staffel.run.directory import Run


@pytest.fixture
def unpack(tmp_path):
    """Unpack one of this directory's archives, and open a run in it."""

    def unpack(archive_name, run_name):
        with tarfile.open(Path(__file__).with_name(archive_name)) as archive:
            archive.extractall(tmp_path, filter="data")
        return Run.open(tmp_path / "runs" / run_name)

    return unpack
