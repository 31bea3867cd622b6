import errno
import os
import stat

import pytest

from staffel.system import atomic, permissions


def test_a_failed_write_keeps_the_old_file_leaves_no_draft_and_names_the_file(tmp_path):
    path = tmp_path / "written" / ("n" * 255)
    path.parent.mkdir()
    atomic.write_json(path, {"step": 1})
    with pytest.raises(OSError, match=path.name), atomic.writing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert {each: each.read_text() for each in path.parent.iterdir()} == {path: '{\n "step": 1\n}\n'}


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 0o664), ({"mode": 0o640}, 0o640), ({"readers": permissions.NOBODY}, 0o600)]
)
def test_a_new_file_is_as_open_as_the_umask_the_mode_and_the_readers_allow(tmp_path, options, expected):
    before = os.umask(0o002)
    try:
        with atomic.writing(tmp_path / "file", **options) as file:
            assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == expected
    finally:
        os.umask(before)


@pytest.mark.parametrize("keep_suffix", [False, True])
def test_a_draft_is_hidden_and_has_the_files_suffix_only_on_request(tmp_path, keep_suffix):
    with atomic.draft_path(path := tmp_path / "trace.json.gz", keep_suffix=keep_suffix) as draft:
        draft.write_text("whole")
        assert (draft.name[0], draft.name.endswith(".json.gz"), path.exists()) == (".", keep_suffix, False)
    assert path.read_text() == "whole"
