"""Records the image and the packages that a run trains with, since a change of either can change the losses."""

import hashlib
import os
from pathlib import Path
from typing import Any

from staffel.run.directory import Attempt, Run
from staffel.run.events import Image, Versions


def extra_packages_dir(image: str) -> Path:
    """Return the directory where `staffel image build` puts the packages that it could not put into the image."""
    return Path(f"{image}.packages")


def image_facts(image: str | None) -> dict[str, Any]:
    """Return an image's path and fingerprint.

    A SIF file starts with a random build id, so its first bytes and its size identify it.
    """
    if not image or not os.path.isfile(image):  # noqa: PTH113
        return {"path": image, "fingerprint": image and "a directory"}
    with Path(image).open("rb") as file:
        start, size = file.read(1 << 16), os.fstat(file.fileno()).st_size
    return {"path": image, "fingerprint": hashlib.sha256(start + str(size).encode()).hexdigest()[:16]}


def image_change(run: Run, current: dict[str, Any]) -> str | None:
    """Return a warning if the run last trained with a different image than `current`, a result of `image_facts`."""
    before = run.state().last(Image)
    if not before or before.fingerprint == current["fingerprint"]:
        return None
    if before.path == current["path"]:
        return f"The image {current['path']} has been replaced since the run last trained."
    return f"The run last trained with {before.path or 'no image'}, and now has {current['path'] or 'none'}."


def record_image(attempt: Attempt, image: str | None) -> None:
    """Record the attempt's image, and warn if it has changed."""
    current = image_facts(image)
    if change := image_change(attempt.run, current):
        attempt.warn(change)
    attempt.record(Image(**current))


def record_versions(attempt: Attempt, versions: dict[str, str]) -> None:
    """Record the versions of the attempt's packages, and warn if they have changed."""
    last = attempt.run.state().last(Versions)
    before = last.versions if last else versions
    changed = [name for name in before | versions if before.get(name) != versions.get(name)]
    if changed:
        listing = ", ".join(f"{name} {before.get(name, 'none')} -> {versions.get(name, 'none')}" for name in changed)
        attempt.warn(f"Packages have changed since the run last trained: {listing}.")
    attempt.record(Versions(versions=versions))
