"""Scores one of a run's checkpoints, or the mean of several, on this machine or in a job."""

import dataclasses
import os
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.cluster.scheduler import side_jobs
from staffel.cluster.scheduler.side_jobs import SideJob
from staffel.convert.average import checkpoints_at, chosen_steps, describe_steps, holding_all
from staffel.convert.export import ExportRequest, checked_specs, writing_submission
from staffel.convert.hugging_face import tokenizer_files
from staffel.data.corpus.datasets import stored_datasets
from staffel.errors import InputError, StaffelError
from staffel.models.families.registry import export_family
from staffel.run import sharing
from staffel.run.checkpoints.pending_work import SavedWeights
from staffel.run.directory import Run, Submission
from staffel.run.evaluation.pending import PendingEvaluation, pending_evaluations
from staffel.run.evaluation.request import Answer, Request
from staffel.run.evaluation.task_set import OWN_TASKS, evaluation_directory
from staffel.run.frozen_plugins import check_trust
from staffel.spec.plugins.tracebacks import blaming_plugins
from staffel.spec.schema.evaluation import Evaluation
from staffel.spec.schema.trainer import Spec
from staffel.submit.checks.secrets import drop_unreadable_variables
from staffel.submit.proposal import Listener
from staffel.system import permissions
from staffel.system.atomic import write_json
from staffel.system.locks import Locks
from staffel.system.walk import remove_trees
from staffel.workloads.megatron.evaluation import launcher, setup
from staffel.workloads.megatron.evaluation.fetching import copy_task_set, fetch_task_set
from staffel.workloads.megatron.export_setup import prepare_lora_export, tokenizer_for_export, wait_for_job

_WORK_PREFIX = "by-hand-"
_JOB_NOTE = "job.json"


@dataclass(frozen=True)
class EvaluateOptions:
    """The options of `staffel evaluate`. Those that are None take the value of the spec's `evaluation`."""

    step: int | None = None
    average: str | None = None
    tasks: str | None = None  # As typed: "hellaswag,piqa".
    task_dir: str | None = None
    fewshot: int | None = None
    limit: int | None = None
    batch_size: int | None = None
    chat_template: bool | None = None
    tokenizer: str | None = None
    slurm: bool = False

    def applied_to(self, keys: Evaluation) -> Evaluation:
        """Return the spec's keys with the options that are set."""
        names = keys.tasks if self.tasks is None else [word.strip() for word in self.tasks.split(",")]
        if not names:
            raise InputError("Name the tasks with --tasks, since the run's spec has no evaluation.tasks.")
        if not all(names):
            raise InputError(f"--tasks takes names between commas, such as hellaswag,piqa, and not {self.tasks!r}.")
        given = {name: value for name, value in vars(self).items() if name in vars(keys) and value is not None}
        given["tasks"] = names
        return dataclasses.replace(keys, **given)


def evaluate_pending(run: Run, options: EvaluateOptions, listener: Listener) -> list[dict[str, Any]]:
    """Score the checkpoints that the run's own side jobs have left without scores."""
    if dataclasses.replace(options, slurm=False, batch_size=None, tokenizer=None) != EvaluateOptions():
        raise InputError("--pending takes the steps, the tasks and their settings from the run. Leave those out.")
    run.require_trainer("an evaluation")
    submission = run.require_submission()
    steps = [due.step for due in pending_evaluations(submission, submission.spec().train.steps, with_given_up=True)]
    with holding_all(run, steps):
        return [evaluate(run, dataclasses.replace(options, step=step), listener) for step in steps]


@blaming_plugins()
def evaluate(run: Run, options: EvaluateOptions, listener: Listener) -> dict[str, Any]:
    """Score a checkpoint or an average, add the scores to the run, and return them with the step."""
    run.require_trainer("an evaluation")
    submission = run.require_submission().claimed()
    steps = chosen_steps(run, options.step, options.average)
    with sharing.writing_to(run), holding_all(run, steps), _work_directory(run) as work_dir:
        evaluation = _Evaluation(submission, steps, options, listener, work_dir)
        answer = evaluation.in_job() if options.slurm else evaluation.here()
    for warning in answer.warnings:
        listener.warn(warning)
    result = {"step": steps[-1], "average": list(steps) if steps[1:] else None, "scores": answer.scores}
    return result | {"lm_eval": shlex.join(["lm_eval", *answer.lm_eval_arguments])}


class _Evaluation:
    """One evaluation by hand. Making it refuses weights that cannot be exported, and stores their tokenizer."""

    def __init__(
        self,
        submission: Submission,
        steps: tuple[int, ...],
        options: EvaluateOptions,
        listener: Listener,
        work_dir: Path,
    ) -> None:
        self._submission, self._listener, self._work_dir = submission, listener, work_dir
        self._spec = spec = submission.spec()
        drop_unreadable_variables(spec)
        keys = options.applied_to(spec.evaluation)
        if options.slurm or launcher.needs_ranks_python(spec):
            check_trust(submission, "job's set-up", submission.script)
        self._checkpoints = checkpoints_at(submission.run, steps)
        writer = writing_submission(submission.run, self._checkpoints[-1])
        weights_spec = self._check_export(steps)
        chat_template = setup.uses_chat_template(keys.chat_template, stored_datasets(writer))
        self._store_tokenizer(writer, options.tokenizer, needs_template=chat_template)
        self._request = Request(
            list(dict.fromkeys(keys.tasks)),
            keys.fewshot,
            None if weights_spec.init_from.path else weights_spec.model.seq,
            run_dir=str(submission.run.path),
            steps=list(steps),
            tokenizer_dir=str(work_dir / "tokenizer"),
            limit=keys.limit,
            batch_size=keys.batch_size,
            chat_template=chat_template,
            **self._task_source(keys.tasks, options.task_dir),
        )
        unlike = dataclasses.replace(keys, batch_size=spec.evaluation.batch_size) != spec.evaluation
        self._is_as_in_spec = not (unlike or steps[1:] or options.task_dir)

    def here(self) -> Answer:
        self._listener.say(f"Evaluating {describe_steps(self._request.steps)} of {self._spec.name}.")
        # The GPUs of a machine without Slurm may be training.
        is_free = self._spec.on_slurm or self._submission.state().has_ended
        request = dataclasses.replace(self._request, gpus=None if is_free else 0)
        variables = self._submission.claim_variables
        return self._completed(launcher.ask_here(self._spec, request, self._work_dir, variables, is_for_a_job=False))

    def in_job(self) -> Answer:
        spec, run, work_dir = self._spec, self._submission.run, self._work_dir
        if not spec.on_slurm:
            raise InputError(f"--slurm needs a cluster, and the run's site is {spec.site.name}. Leave it out.")
        if spec.site.is_login_only(run.path):
            raise InputError(f"The compute nodes do not see {run.path}. Leave out --slurm.")
        setup.check_slurm_takes_job(spec, gpus := setup.gpus_for_a_job(spec))
        if doubt := setup.memory_doubt(spec, gpus):
            self._listener.warn(doubt)
        task_set, outside_paths = self._task_set_for_job()
        request = dataclasses.replace(self._request, task_set=str(task_set), task_dir=None, gpus=gpus)
        request.write(work_dir)
        command = launcher.ranks_python_command(spec, request, work_dir, outside_paths, is_on_a_node=True)
        claim = [f"{name}={value}" for name, value in self._submission.claim_variables.items()]
        stem, resources = run.side_jobs / f"evaluation-{work_dir.name}", side_jobs.evaluation_resources(spec, gpus)
        job = SideJob(f"{spec.name}-evaluation", ["env", *claim, *command], stem, run.path, resources)
        write_json(work_dir / _JOB_NOTE, job_id := side_jobs.queue(spec, job))
        self._listener.say(f"Queued job {job_id}. Ctrl-C leaves it running, and it adds its scores to the run.")
        wait_for_job(spec, job_id)
        (work_dir / _JOB_NOTE).unlink()
        return self._completed(
            Answer.read(work_dir, f"Job {job_id} has ended without scores. See {stem}-{job_id}.log.")
        )

    def _check_export(self, steps: tuple[int, ...]) -> Spec:
        """Refuse weights that cannot be exported. Return the spec that they were trained under."""
        average = steps if steps[1:] else ()
        request = ExportRequest(self._submission.run, steps[-1], self._work_dir, adapter=False, average=average)
        export_family(spec := checked_specs(request, self._checkpoints)[-1])
        if spec.lora.rank:
            with self._listener.progress("fetching") as report:
                prepare_lora_export(request, self._checkpoints[-1], spec, self._listener.warn, report)
        return spec

    def _store_tokenizer(self, writer: Submission, named: str | None, *, needs_template: bool) -> None:
        try:
            files = tokenizer_for_export(writer, named, self._listener.warn)
        except InputError as error:
            raise InputError(
                str(error).replace(tokenizer_files.NO_TOKENIZER_ADVICE, "Name it with --tokenizer.")
            ) from None
        if needs_template and not tokenizer_files.has_chat_template(files):
            raise InputError("The run's tokenizer has no chat template. Add --no-chat-template.")
        tokenizer_files.write_files(files, self._work_dir / "tokenizer")

    def _task_source(self, tasks: list[str], task_dir: str | None) -> dict[str, Any]:
        """Return where the tasks come from. The run's own copies go first, so that scores stay comparable."""
        if task_dir:
            if not Path(task_dir).is_dir():
                raise InputError(f"--task-dir names {task_dir}, which is not a directory.")
            return {"task_dir": os.path.realpath(task_dir)}
        stored, folder = setup.stored_task_set(self._submission), self._spec.evaluation.task_dir
        if stored and (own := stored[0] / OWN_TASKS).exists():
            check_trust(self._submission, "own tasks", own)
        elif folder:
            check_trust(self._submission, "own tasks", Path(folder))
        if not stored:
            return self._task_source(tasks, folder) if folder else {}
        directory, receipt = stored
        if set(tasks) <= set(receipt.tasks):
            return {"task_set": str(directory)}
        return {"task_dir": str(directory / OWN_TASKS)} if receipt.folder_checksum else {}

    def _task_set_for_job(self) -> tuple[Path, list[str]]:
        """Return the directory of the job's task set, and the paths outside it that the tasks read."""
        request = self._request
        if request.task_set and (stored := setup.stored_task_set(self._submission)):
            return stored[0], stored[1].outside_paths
        self._listener.say("Fetching the tasks.")
        to_fetch = Request(request.tasks, request.fewshot, request.context_tokens, task_dir=request.task_dir)
        source, receipt = fetch_task_set(self._spec, to_fetch)
        setup.check_nodes_see(self._spec, receipt.outside_paths)
        copy_task_set(source, receipt, self._work_dir / "tasks", request.task_dir)
        return self._work_dir / "tasks", receipt.outside_paths

    def _completed(self, answer: Answer) -> Answer:
        """If this is the evaluation that the spec asks for, spare the run's own side job from repeating it."""
        if self._is_as_in_spec:
            PendingEvaluation.of(self._submission, SavedWeights.of(self._checkpoints[-1].manifest)).complete()
        return answer


@contextmanager
def _work_directory(run: Run) -> Iterator[Path]:
    """Yield a new directory in the run, and remove it afterwards unless a job still uses it.

    The directories that killed commands and their jobs have left are removed first.
    """
    parent = evaluation_directory(run)
    with closing(Locks(parent / ".lock")) as locks:
        for old in parent.glob(f"{_WORK_PREFIX}*"):
            with suppress(StaffelError, OSError):
                if locks.take(old.name) and not side_jobs.live_job(old / _JOB_NOTE):
                    remove_trees([old])
        locks.take(name := _WORK_PREFIX + os.urandom(4).hex())
        permissions.make_directory(work_dir := parent / name)
        try:
            yield work_dir
        finally:
            if not (work_dir / _JOB_NOTE).exists():
                remove_trees([work_dir])
