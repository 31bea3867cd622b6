import os
import shutil
import struct
from types import SimpleNamespace

import pytest
from support.colleagues import GROUP, USERS, LocalUser, project_directory
from support.lab import Lab

OTHER_GROUP, STRANGER = 61_010, 61_003


@pytest.fixture
def centre(tmp_path, cannot_run):
    """Two users of a project, a stranger from another, the project's directory, and a scratch for all."""
    if os.geteuid() or not shutil.which("setpriv"):
        cannot_run("needs root and setpriv")
    tmp_path.chmod(0o755)
    for name in ("data", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "scratch").chmod(0o1777)

    def give_default_acl(directory, group):
        """As `setfacl -m g:GROUP:rwx,d:g:GROUP:rwx` does."""
        entries = [(0x01, 7, -1), (0x04, 5, -1), (0x08, 7, group), (0x10, 7, -1), (0x20, 5, -1)]
        content = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
        for kind in ("access", "default"):
            os.setxattr(directory, f"system.posix_acl_{kind}", content)

    return SimpleNamespace(
        owner=LocalUser(USERS["owner"], [GROUP, OTHER_GROUP], tmp_path),
        colleague=LocalUser(USERS["colleague"], [GROUP], tmp_path),
        stranger=LocalUser(STRANGER, [OTHER_GROUP], tmp_path),
        other_group=OTHER_GROUP,
        project=project_directory(tmp_path / "project"),
        scratch=tmp_path / "scratch",
        spec=Lab(tmp_path / "data").spec,
        give_default_acl=give_default_acl,
    )


@pytest.fixture
def hand_over(lab):
    """Copy a finished run to a place, as a user's."""

    def hand_over(user, path):
        shutil.copytree(lab.reference().path, path, symlinks=True)
        for each in (path, *path.rglob("*")):
            os.lchown(each, user.uid, user.uid)
        return path

    return hand_over
