"""What a LoRA run needs beyond a valid spec: a base, and for a quantised one bitsandbytes."""

import importlib.util
import os
import subprocess

from staffel.bundled.extras import install_extra
from staffel.cluster.container.runtime import find_runtime, runtime_variables
from staffel.run.software import extra_packages_dir
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec

_PACKAGE = "bitsandbytes"
_LACKS, _PATIENCE_SECONDS = 42, 60
_PROBE = f"import importlib.util, sys; sys.exit(0 if importlib.util.find_spec('{_PACKAGE}') else {_LACKS})"


def check_needs(spec: Spec, findings: Findings, *, is_trial: bool) -> None:
    """`staffel check` and `staffel bench` draw their base at random."""
    if not spec.init_from.path and not is_trial:
        findings.error(
            ("lora.rank", "init_from"),
            "LoRA trains adapters on a trained model, and this spec names none. Set init_from, or leave out lora.",
        )
    if not spec.lora.is_quantised or findings.errors:
        return
    image, need = spec.container.image, f"lora.base={spec.lora.base} needs {_PACKAGE}"
    if (has_it := _ranks_have_it(spec, may_install=not findings.dry_run)) is None:
        findings.warn("lora.base", f"{need}, and whether the ranks have it is unknown. Try it with `staffel check`.")
    elif not has_it:
        place = f" --target {extra_packages_dir(image)}" if image else ""
        remedy = f"Add it with `{spec.job.python or 'python'} -m pip install --no-deps{place} {_PACKAGE}`."
        findings.error_unless_dry_run(
            "lora.base", f"{need}, and {image or 'the Python of the ranks'} lacks it. {remedy}"
        )


def _ranks_have_it(spec: Spec, *, may_install: bool) -> bool | None:
    image, python = spec.container.image, spec.job.python
    if image:
        runtime = find_runtime(spec.container.runtime)
        inside = [runtime or "", "exec", "--cleanenv", "--no-home", "--pwd", "/", image, python or "python"]
        found = (extra_packages_dir(image) / _PACKAGE).is_dir() or _ask(inside)
    elif python:
        found = _ask([python])
    else:
        found = bool(importlib.util.find_spec(_PACKAGE)) or (may_install and install_extra("lora"))
    may_come_later = "PYTHONPATH" in spec.env or (spec.job.setup and not image)
    return None if not found and may_come_later else found


def _ask(python: list[str]) -> bool | None:
    try:
        status = subprocess.run(
            [*python, "-c", _PROBE],
            env=runtime_variables() | dict(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        ).returncode
    except (OSError, subprocess.TimeoutExpired):
        return None
    return {0: True, _LACKS: False}.get(status)
