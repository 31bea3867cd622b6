"""Downloads the wheels that a machine with only torch lacks, and installs them there without touching its Python."""

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from support import ROOT

# The `train` extra would bring torch too. Of megatron-core's other needs, numpy is among the launcher's.
_BESIDE_MEGATRON = ("packaging", "psutil")
# pip needs this to install the clone.
_BUILD_BACKEND = "setuptools"
_OLDEST_GLIBC, _NEWEST_GLIBC = 17, 28


def fetch(folder: Path, python_version: str, arch: str) -> None:
    """Replace the folder's wheels by the launcher's dependencies and megatron-core, at the project's pins."""
    platforms = [f"manylinux_2_{minor}_{arch}" for minor in range(_NEWEST_GLIBC, _OLDEST_GLIBC - 1, -1)]
    target = [
        f"--python-version={python_version}",
        *(f"--platform={it}" for it in [*platforms, f"manylinux2014_{arch}"]),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", *target, "--dest", fresh]
        download += ["--constraint", ROOT / "launch/pins.txt"]
        for wanted in ([ROOT, *_BESIDE_MEGATRON, _BUILD_BACKEND], ["--no-deps", "megatron-core"]):
            if subprocess.call([*download, *wanted]):
                sys.exit("The wheels could not be downloaded. pip's reason is above.")
        for wheel in Path(fresh).glob("*.whl"):
            # Another version of the same package would make the choice at the install a matter of chance.
            for earlier in folder.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
                earlier.unlink()
            wheel.rename(folder / wheel.name)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} holds {len(sizes)} wheels of {sum(sizes) / 2**20:.0f} MiB, for Python {python_version} on {arch}.")


def install(folder: Path, prefix: Path, timeout_seconds: float) -> Path:
    """Return the Python of a new virtual environment with this Python's packages, Staffel, and what was lacking."""
    if not (megatron := list(folder.glob("megatron_core-*.whl"))):
        sys.exit(f"{folder} has no wheel of megatron-core. Fill it with --fetch-wheels, on a machine with an index.")
    venv.create(prefix, symlinks=True)
    # --system-site-packages would miss the packages of a Python that is itself in a virtual environment.
    inherited = [*filter(sys.path.__contains__, [site.getusersitepackages()]), *site.getsitepackages()]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    (packages / "machine.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in inherited))
    python = prefix / "bin/python"
    # The machine's own pip settings may name an index, or constraints that the wheels do not meet.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    command = [python, "-m", "pip", "install", "--no-index", "--no-cache-dir", "--find-links", folder]
    try:
        subprocess.run(
            [*command, "--editable", ROOT, *megatron, *_BESIDE_MEGATRON],
            env=environment | {"PIP_CONFIG_FILE": os.devnull},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout_seconds,
            check=True,
        )
    except subprocess.SubprocessError as error:
        sys.exit(f"{(error.output or b'').decode()[-3000:]}\nThe wheels in {folder} could not be installed: {error}")
    return python
