"""Decides whether a rank needs NVIDIA's forward-compatibility libraries, which run a newer CUDA on an older driver.

`rank.sh` runs this module inside the container, and puts the directory that it prints first on the library path.
NVIDIA's images make this choice in their own start-up scripts, which cannot be relied on in a read-only image.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from staffel.system import cuda_driver

# NVIDIA's PyTorch images keep the libraries in lib.real, and the cuda-compat package keeps them one level up.
LIBRARIES = ("/usr/local/cuda/compat/lib.real/libcuda.so.1", "/usr/local/cuda/compat/libcuda.so.1")
# The CUDA error codes with which the libraries reject a node, as NVIDIA's guide documents them.
_REJECTIONS = {803: "they do not support this driver", 804: "they do not support this kind of GPU"}


def directory_to_use() -> Path | None:
    """Return the compatibility libraries' directory if they are newer than the driver and accept the node."""
    directory = next((path.parent for path in map(Path, LIBRARIES) if path.exists()), None)
    native = cuda_driver.supported_cuda()
    if directory is None or native is None:
        return None
    offered = _call_with(directory, cuda_driver.supported_cuda)
    # If the driver is newer than the libraries, they make every CUDA call fail.
    if offered is None or tuple(offered) <= native:
        return None
    situation = "The driver supports CUDA {}.{}, and {} has libraries for {}.{}".format(*native, directory, *offered)
    # Any other error is a node fault. Use the libraries, so that the rank reports that fault and not an old driver.
    rejection = _REJECTIONS.get(_call_with(directory, cuda_driver.initialise))
    print(f"{situation}, but {rejection}." if rejection else f"{situation}, which this rank uses.", file=sys.stderr)
    return None if rejection else directory


def _call_with(directory: Path, function: Callable[[], Any]) -> Any:
    """Call `function` in a new process that has `directory` first on its library path. Return None if that fails."""
    code = f"import json, {function.__module__} as module; print(json.dumps(module.{function.__name__}()))"
    library_path = ":".join(filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": library_path}
    answer = subprocess.run([sys.executable, "-B", "-S", "-c", code], env=environment, stdout=subprocess.PIPE)
    return None if answer.returncode else json.loads(answer.stdout)


if __name__ == "__main__":
    print(directory_to_use() or "")
