"""Builds the Nsight Systems command that the profiled ranks run under."""

from pathlib import Path

from staffel.run.directory import Run
from staffel.spec.notation import parse_indices
from staffel.spec.schema.trainer import NVTX_CAPTURE, Spec


def nsys_lines(spec: Spec) -> list[tuple[list[str], str]]:
    """Return the profiler's part of the rank command as the script's lines, each with its words and its reason."""
    if (profile := spec.profile).tool != "nsys":
        return []
    report = Run(Path(spec.run_dir.replace("%", "%%"))).trace("%q{STAFFEL_ATTEMPT}", "%q{RANK}", "nsys")
    return [
        (["--on-ranks", ",".join(map(str, parse_indices(profile.ranks)))], "Only these run under what follows."),
        ([profile.nsys, "profile", "--trace=cuda,nvtx" if spec.on_gpus else "--trace=nvtx"], ""),
        (["--sample=none", "--cpuctxsw=none"], "Most sites do not allow these."),
        (["--capture-range=nvtx", f"--nvtx-capture={NVTX_CAPTURE}"], f"The rank opens it for steps {profile.steps}."),
        (["--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0"], "torch does not register its ranges' names."),
        (["--capture-range-end=stop", "--kill=none"], "Write the report then, and train on."),
        (["--wait=primary"], "Do not wait for the compiler's workers."),
        ([f"--output={report}"], ""),
        *([(profile.nsys_options, "From profile.nsys_options.")] if profile.nsys_options else []),
        (["--"], ""),
    ]
