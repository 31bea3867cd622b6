"""A copy has the rights that are usual in its place, unless its source is less open."""

import os
import shutil
import stat
import struct
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.texts import write_jsonl

from staffel.cli.data.stage import stage
from staffel.cli.data.tokenize import tokenize
from staffel.cli.run.export import export
from staffel.run.directory import Run
from staffel.storage.run_transfer import link_or_copy

# The kernel's form of u::rwx, g::r-x, g:4321:rwx, m::rwx, o::---.
ENTRIES = [(0x01, 7, -1), (0x04, 5, -1), (0x08, 7, 4321), (0x10, 7, -1), (0x20, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


def invoke(command, *arguments):
    done = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output


def rights(path):
    acl = [os.getxattr(path, name) for name in sorted(os.listxattr(path)) if "posix_acl" in name]
    return stat.filemode(path.stat().st_mode), path.stat().st_gid, acl


def unlike_plain_ones(directory):
    (directory / "plain").mkdir()
    (directory / "plain/file").touch()
    plain = [rights(directory / name) for name in ("plain", "plain/file")]
    return {str(path): rights(path)[:2] for path in directory.rglob("*") if rights(path) not in plain}


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.fixture
def project(tmp_path):
    """Of another group than ours, where we have one."""
    (path := tmp_path / "project").mkdir()
    others = [1234] if not os.geteuid() else set(os.getgroups()) - {os.getegid()}
    os.chown(path, -1, next(iter(others), -1))
    path.chmod(0o2770)
    return path


@pytest.fixture
def public_run(lab, tmp_path):
    return Run(shutil.copytree(lab.reference().path, tmp_path / "public", symlinks=True))


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["027", "002", *(pytest.param(it, marks=pytest.mark.long) for it in ("077", "acl"))])
def test_token_files_copies_and_exports_of_public_sources_follow_the_umask(public_run, project, umask, mask):
    write_jsonl("raw/a.jsonl", ["text"])
    if mask == "acl":
        os.setxattr(project, "system.posix_acl_default", ACL)
    else:
        umask(int(mask, 8))
    invoke(tokenize, "raw", "--tokenizer=bytes", "--workers=1", "--output", project / "tokens/a")
    invoke(stage, project / "tokens", project / "staged")
    invoke(export, public_run.path, project / "models/a", "--no-tokenizer")
    assert unlike_plain_ones(project) == {}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_export_keeps_the_rights_of_the_empty_directory_that_it_fills(public_run, project, umask, mode):
    project.chmod(mode)
    before = rights(project)
    invoke(export, public_run.path, project, "--no-tokenizer")
    assert rights(project) == before
    assert unlike_plain_ones(project) == {}


def test_a_file_is_linked_only_if_it_has_a_copys_rights_and_a_private_one_stays_private(umask):
    modes = {"alike": 0o644, "private": 0o600, "open": 0o666}
    for name, mode in modes.items():
        Path(name).write_text(name)
        Path(name).chmod(mode)
    Path("leading").symlink_to("private")
    link_or_copy(Path(), [*modes, "leading"], Path("origin"), lambda *_: None)
    found = {path.name: (stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) for path in Path("origin").iterdir()}
    assert found == {"alike": (0o644, 2), "private": (0o600, 3), "open": (0o644, 1), "leading": (0o600, 3)}
