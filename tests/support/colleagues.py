"""Makes ordinary users of one project, on a test cluster or locally. They exist only in a mount namespace."""

import json
import os
import shlex
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from staffel import errors
from support import ROOT, staffel
from support.cluster import Cluster

GROUP, USERS = 61_000, {"owner": 61_001, "colleague": 61_002}


class ClusterUser(Cluster):
    """The test cluster as one of `USERS` sees it: every command runs as that user."""

    def __init__(self, cluster, name, home):
        self.prefix, self.uid = cluster.prefix, USERS[name]
        os.chown(home.mkdir() or home, self.uid, self.uid)
        variables = (
            f"HOME={home}",
            f"XDG_STATE_HOME={home}",
            f"XDG_CONFIG_HOME={home}",
            f"USER={name}",
            f"LOGNAME={name}",
        )
        self.login = ("setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--init-groups", "env", *variables)

    def run(self, *command):
        return super().run(*self.login, *command)

    def staffel(self, *arguments, variables=(), **options):
        return staffel(*arguments, prefix=(*self.prefix, "run", *self.login, *variables), **options)

    def json(self, *arguments, **options):
        return json.loads(self.staffel(*arguments, "--json", **options).stdout)


class LocalUser:
    """A user without a cluster, who can reach this Python, this checkout and `directory`."""

    def __init__(self, uid, groups, directory):
        self.uid, self.home, self.umask = uid, directory / f"home-{uid}", 0o022
        os.chown(self.home.mkdir(0o700) or self.home, uid, uid)
        self._become = ("setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={','.join(map(str, [uid, *groups]))}")
        source = Path(errors.__file__).parents[2]
        self._mounts = list(
            opening_mounts([Path(path).resolve() for path in (sys.base_prefix, sys.prefix, source, directory)])
        )
        self._directory = directory

    def staffel(self, *arguments, **options):
        return staffel(*arguments, prefix=self._login(), **options)

    def shell(self, line):
        subprocess.run([*self._login(), "sh", "-ec", line], check=True)

    def readable(self, *roots):
        """Return the files at or below these paths that this user could read, knowing their names."""
        return [path for path in self._passing("-r", roots) if path.is_file()]

    def writable(self, *roots):
        return self._passing("-w", roots)

    def _passing(self, test, roots):
        paths = [str(path) for root in roots for path in (root, *root.rglob("*"))]
        assert all(root.exists() for root in roots), roots
        script = f'for path; do if [ {test} "$path" ]; then echo "$path"; fi; done'
        found = subprocess.check_output([*self._login(), "sh", "-c", script, "sh", *paths], text=True)
        return list(map(Path, found.splitlines()))

    def _login(self):
        steps = [*self._mounts, shlex.join(["cd", str(self._directory)]), f"umask {self.umask:o}", 'exec "$@"']
        variables = [f"{name}={self.home}" for name in ("HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME")]
        variables += [f"USER=user{self.uid}", f"LOGNAME=user{self.uid}"]
        return ("unshare", "--mount", "sh", "-ec", "\n".join(steps), "sh", *self._become, "env", *variables)


@contextmanager
def project_cluster(directory, *visible):
    """Yield a test cluster whose users can reach this Python, this checkout and the directories `visible`."""
    cluster = Cluster(directory / "cluster")
    people = "".join(f"{name}:x:{uid}:{uid}::/nonexistent:/bin/sh\n" for name, uid in USERS.items())
    groups = "".join(f"{name}:x:{uid}:\n" for name, uid in USERS.items()) + f"project:x:{GROUP}:{','.join(USERS)}\n"
    lines = []
    for name, added in (("passwd", people), ("group", groups)):
        (directory / name).write_text(Path("/etc", name).read_text() + added)
        lines.append(shlex.join(["mount", "--bind", str(directory / name), f"/etc/{name}"]))
    lines += opening_mounts([Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT, directory, *visible)])
    script = "\n".join([*lines, shlex.join([*cluster.prefix, "up"])])
    subprocess.run(["unshare", "--mount", "sh", "-ec", script], cwd="/", check=True)
    try:
        yield cluster
    finally:
        cluster.control("down")


def project_directory(path):
    """Make a setgid directory that the project's group can write to, as computing centres do."""
    path.mkdir()
    os.chown(path, 0, GROUP)
    path.chmod(0o2770)
    return path


def opening_mounts(paths):
    """Yield shell lines that let all users reach these paths, which may lie in root's home.

    In the namespace, each closed directory gives way to an open one with only the entries that are needed.
    """
    closed = {part for path in paths for part in (path, *path.parents) if not part.stat().st_mode & stat.S_IXOTH}
    for directory in sorted(closed):
        below = {path.relative_to(directory).parts[:1] for path in paths if path.is_relative_to(directory)}
        entries = sorted(os.listdir(directory)) if () in below else sorted(parts[0] for parts in below)  # noqa: PTH208
        yield shlex.join(["cd", str(directory)])
        yield shlex.join(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", str(directory)])
        for name in entries:
            yield shlex.join(["mkdir" if (directory / name).is_dir() else "touch", str(directory / name)])
            yield shlex.join(["mount", "--no-canonicalize", "--rbind", f"./{name}", str(directory / name)])
    yield "cd /"
