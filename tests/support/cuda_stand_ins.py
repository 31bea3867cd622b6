"""Stand-ins for NVIDIA's driver, its cuda-compat package and a CUDA build of torch, as options of `apptainer exec`.

The libraries are compiled here, and answer only `cuDriverGetVersion` and `cuInit`. They show what the real dynamic
linker loads in a real container. They cannot show that NVIDIA's libraries answer as its guide says.
"""

import os
import subprocess
from pathlib import Path

from staffel.cluster.container.runtime import runtime_variables


def libcuda(directory, cuda, init_result=0):
    """Compile a libcuda.so.1 that supports this release of CUDA, and return its path."""
    major, minor = map(int, cuda.split("."))
    source = f"int cuDriverGetVersion(int *version) {{ *version = {1000 * major + 10 * minor}; return 0; }}\n"
    source += f"int cuInit(unsigned flags) {{ return {init_result}; }}\n"
    path = Path(directory, "libcuda.so.1").absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    options = ["-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{path.name}"]
    subprocess.run(["gcc", *options, "-o", path, "-xc", "-"], input=source, text=True, check=True)
    return path


def driver(cuda):
    """Put the node's driver where `--nv` puts it."""
    return ["--containlibs", str(libcuda("driver", cuda))]


def compat(cuda="13.0", init_result=0, folder="lib.real"):
    """Put forward-compatibility libraries where NVIDIA's images have them."""
    libcuda(Path("compat", folder), cuda, init_result)
    return ["--bind", f"{Path.cwd()}/compat:/usr/local/cuda/compat"]


def torch_for(image, cuda):
    """Make the image's CPU build of torch say that it was built for this release of CUDA."""
    code = "import importlib.util as u; p = u.find_spec('torch').origin.replace('__init__', 'version'); "
    command = ["apptainer", "exec", "--cleanenv", image, "python", "-c", code + "print(p); print(open(p).read())"]
    inside, text = subprocess.check_output(command, env=os.environ | runtime_variables(), text=True).split("\n", 1)
    Path("torch_version.py").write_text(f"{text}\ncuda = {cuda!r}\n")
    return ["--bind", f"{Path.cwd()}/torch_version.py:{inside}"]
