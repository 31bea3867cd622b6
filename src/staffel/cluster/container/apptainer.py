"""Builds the Apptainer command that a rank runs in."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from staffel.errors import InputError
from staffel.run.software import extra_packages_dir
from staffel.spec.schema.launch import LaunchSpec

_UNBINDABLE = re.compile(r'[,:^"\udc80-\udcff]|[\s\\]\Z')


def bind_directories(paths: Iterable[str]) -> list[str]:
    """Return the fewest directories to bind for `paths`, with their links' targets, or the links would dangle."""
    everything = {alias for path in paths for alias in _aliases(Path(path))}
    directories = {path.parent if path.is_file() else path for path in everything}
    outermost = sorted(str(path) for path in directories if not any(parent in directories for parent in path.parents))
    return list(map(bindable, outermost))


def bindable(path: str) -> str:
    """Return the path, or raise InputError if Apptainer's --bind cannot express it."""
    if _UNBINDABLE.search(path):
        raise InputError(
            f"Apptainer cannot bind {path!r}. It needs UTF-8 with no comma, colon, caret or double quote, "
            "and no space or backslash at the end. Rename the directory."
        )
    return path


def _aliases(path: Path) -> set[Path]:
    """Return the path, and every path that it turns into as its symbolic links are resolved one at a time."""
    found, fresh = {path, Path(os.path.realpath(path))}, [path]
    while fresh:
        whole = fresh.pop()
        for link in filter(Path.is_symlink, (whole, *whole.parents)):
            hop = Path(os.path.normpath(link.parent / link.readlink() / whole.relative_to(link)))
            if hop not in found and hop.exists():
                found.add(hop)
                fresh.append(hop)
    return found


def added_packages(spec: LaunchSpec) -> str | None:
    """Return the directory of packages that `staffel image build` installed beside the image, if there is one."""
    directory = extra_packages_dir(spec.container.image) if spec.container.image else None
    return str(directory) if directory and directory.is_dir() else None


def container_lines(
    spec: LaunchSpec, data_paths: Iterable[str], *, stages_to_nodes: bool
) -> list[tuple[list[str], str]]:
    """Return the container command as lines of the job script, each as its words and its comment."""
    if not (container := spec.container).image:
        return []
    driver = [{"nvidia": "--nv", "amd": "--rocm"}[spec.site.node.gpu_vendor]] if spec.on_gpus else []
    paths = filter(None, [spec.run_dir, *data_paths, added_packages(spec), *container.binds])
    return [
        (
            [container.runtime, "exec", *driver * container.driver],
            f"Without {driver[0]}: the image has the libraries." if driver and not container.driver else "",
        ),
        (["--cleanenv"], "It gets the variables named above, and Slurm's."),
        (["--no-home"], "Nothing in ~/.local may shadow the image."),
        (["--bind", "/dev/shm"], "Where the node's agent watches the ranks."),
        *((["--bind", path], "") for path in bind_directories(paths)),
        *([(["--bind", "${node:STAFFEL_NODE_COPIES}"], "The node's own copies.")] * stages_to_nodes),
        *([(container.options, "From container.options.")] if container.options else []),
        ([container.image], ""),
    ]
