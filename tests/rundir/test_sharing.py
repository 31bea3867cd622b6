import os
import stat

import pytest

from staffel.run import sharing
from staffel.run.directory import Run


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.mark.parametrize(
    ("directory_mode", "mask", "wish", "file_mode"),
    [
        (0o2750, 0o022, None, 0o664),
        (0o2770, 0o027, None, 0o660),
        (0o2770, 0o077, None, 0o600),
        (0o2770, 0o022, False, 0o644),
        (0o755, 0o022, None, 0o644),
        (0o1777, 0o022, None, 0o644),
        (0o755, 0o077, True, 0o660),
    ],
)
def test_a_run_is_shared_only_in_a_projects_directory_or_by_wish(
    tmp_path, umask, directory_mode, mask, wish, file_mode
):
    (project := tmp_path / "project").mkdir()
    project.chmod(directory_mode)
    umask(mask)
    run = Run(project / "runs/a")
    if (group := sharing.group_for(run.path, wish)) is not None:
        sharing.share(run, group)
    with sharing.writing_to(run):
        run.create()
        run.record("submitted")
    assert stat.S_IMODE(run.events.path.stat().st_mode) == file_mode
    assert umask(mask) == mask
