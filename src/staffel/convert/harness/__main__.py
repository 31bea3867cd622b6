"""Answers the request in a work directory: python -m staffel.convert.harness WORK_DIR"""

import importlib.metadata
import os
import shutil
import sys
import traceback
from pathlib import Path

from staffel.errors import InputError, StaffelError, explained
from staffel.run.evaluation.request import Answer, Request
from staffel.run.evaluation.task_set import DATASETS, OWN_TASKS, TaskSet
from staffel.system.signals import cleaning_up_on_signals

# `datasets` before release 4 runs a dataset's loading script from the Hub, if a task's file says so.
_OLDEST_RELEASES = {"lm_eval": "0.4.13", "datasets": "4", "transformers": "4.51", "accelerate": "0.26"}


def main(work_dir: Path) -> int:
    try:
        with cleaning_up_on_signals():
            answer = _answer(Request.read(work_dir), work_dir)
    except (StaffelError, OSError) as error:
        answer = Answer(error=explained(error), is_refusal=isinstance(error, InputError))
    except Exception as error:
        traceback.print_exc()
        answer = Answer(error=f"lm-evaluation-harness has failed with {type(error).__name__}: {error}")
    answer.write(work_dir)
    return int(bool(answer.error))


def _answer(request: Request, work_dir: Path) -> Answer:
    _check_libraries()
    _set_variables(request, work_dir)
    folder, versions = request.task_dir and Path(request.task_dir), None
    if request.task_set:
        folder, versions = _use_task_set(Path(request.task_set), work_dir)
    # A task's relative `data_files` start in its folder. Elsewhere, a stray directory could pass for a Hub dataset.
    os.chdir(folder or work_dir)

    # The libraries read the variables as they are imported.
    from staffel.convert.harness.tasks import CheckedTasks

    tasks = CheckedTasks(request, folder or None, versions)
    if not request.steps:
        return tasks.rehearse()
    if not request.task_set:
        tasks.rehearse()

    from staffel.convert.harness.scoring import score

    return score(request, tasks, work_dir / "model")


def _check_libraries() -> None:
    """Put the libraries that `containers/additions.sh` has installed on the path, and refuse if any is missing."""
    places = (Path(place, "lm-eval") for place in (os.environ.get("STAFFEL_PACKAGES"), "/opt/staffel") if place)
    sys.path[:0] = [str(place) for place in places if place.is_dir()]
    for name, oldest in _OLDEST_RELEASES.items():
        try:
            release = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            release = ""
        if _numbers(release) < _numbers(oldest):
            raise InputError(
                f"An evaluation needs {name} {oldest} or newer, and {sys.executable} has {release or 'none'}. "
                "Install Staffel's `eval` extra there. `staffel image build IMAGE.sif --eval` adds it to an image."
            )


def _numbers(release: str) -> list[int]:
    return [int(part) for part in release.split(".")[:3] if part.isdecimal()]


def _set_variables(request: Request, work_dir: Path) -> None:
    if request.gpus == 0:
        # This keeps the process off a GPU that may be training.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # With these, accelerate would wait for other ranks.
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    # Some tasks load a metric's code from the Hub. Offline, and with an empty cache of modules, they cannot.
    os.environ.update(HF_EVALUATE_OFFLINE="1", HF_MODULES_CACHE=str(work_dir / "modules"))
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")


def _use_task_set(directory: Path, work_dir: Path) -> tuple[Path | None, dict[str, str]]:
    """Make the libraries read only this task set. Return its folder of own tasks, and the versions of those."""
    if not (receipt := TaskSet.read(directory)):
        raise InputError(f"Files of the fetched tasks in {directory} are lost. `submit RUN` fetches them again.")
    # `datasets` writes locks and processed copies into its cache, so it gets one of its own, made of links.
    cache = work_dir / "hugging-face" / DATASETS
    shutil.rmtree(cache, ignore_errors=True)
    for name in filter(lambda name: name.startswith(f"{DATASETS}/"), receipt.file_bytes):
        (link := cache.parent / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(directory / name)
    os.environ.update(HF_HOME=str(cache.parent), HF_DATASETS_CACHE=str(cache), HF_HUB_CACHE=str(cache.parent / "hub"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    return directory / OWN_TASKS if receipt.folder_checksum else None, receipt.versions


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
