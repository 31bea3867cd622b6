"""Draws people's actions and the order in which processes move, and checks the invariants after each."""

import importlib
import itertools
import json
import operator
import os
import random
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from staffel.cli.main import staffel
from staffel.data.tokenfile import write_token_file
from support.lifecycle import training
from support.lifecycle.actors import Actor
from support.lifecycle.controller import Controller
from support.lifecycle.model import Model, stored_spec

SPEC = """
site: testcluster
model: {{layers: 1, hidden: 16, heads: 2, vocab: 100, seq: 8}}
train: {{steps: 8, global_batch: 2}}
optim: {{min_lr: 1e-5}}
data: {{root: {root}, sets: [{{name: text, path: one}}]}}
validation: {{every_steps: 0}}
checkpoint: {{every_steps: 2, keep_last: 1, keep_every: 6}}
"""
NAMES = ("a", "b", "c")
ACTIONS_A_SEQUENCE = 12
_MOST_COMMANDS = 3
_MOST_LAST_MOVES = 5000


@dataclass
class Command:
    words: tuple
    path: object  # The run that it acts on.
    changes: dict
    parent_path: object = None
    parent: object = None
    model: object = None  # The run whose submission it has won, if any.
    number: int = 0  # The order in which it won.


class Sequence:
    def __init__(self, spec, directory, seed, counts):
        self._spec, self._directory, self._draw, self._counts = spec, directory, random.Random(seed), counts
        self._controller, self._numbers = Controller(), itertools.count(1)
        self._models, self._archives, self._commands = {}, {}, {}
        self._has_archive = self._draw.random() < 0.3
        self._finished, self.story = [], []

    def run(self):
        actions = {self._submit_spec: 3, self._change: 8, self._branch: 2, self._go_back: 1, self._stop: 2}
        actions |= {self._save: 1.5, self._sync: 1, self._scancel: 1, self._crash: 1, self._lose_file: 2}
        actions |= {self._move: 1, self._copy: 1, self._delete: 1}
        try:
            for _ in range(ACTIONS_A_SEQUENCE):
                while len(self._commands) >= _MOST_COMMANDS:
                    self._move_someone()
                (action,) = self._draw.choices(list(actions), list(actions.values()))
                self._counts[(action if self._models else self._submit_spec).__name__[1:]] += 1
                action(self._draw.choice(list(self._models))) if self._models else self._submit_spec(None)
                for _ in range(self._draw.choice([0, 1, 2, 4, 8, 16] if self._models else [1, 2, 4])):
                    self._move_someone()
            assert any(not self._move_someone() for _ in range(_MOST_LAST_MOVES)), "The jobs never end."
        finally:
            for actor in self._actors():
                actor.kill()

    def _submit_spec(self, path):
        path = path if path and self._draw.random() < 0.5 else self._any_path()
        changes, flags = self._changes(), ["--update", "--accept-changes"] * (self._draw.random() < 0.3)
        places = [f"name={path.name}", f"run_dir={path}", *["checkpoint.archive=archive"] * self._has_archive]
        self._submit(Command((self._spec, *places, *flags), path, changes))

    def _change(self, path):
        words = ["--accept-changes"] * (self._draw.random() < 0.6)
        words += [f"data.sets.0.path={self._draw.choice(['one', 'two'])}"] * (self._draw.random() < 0.15)
        self._submit(Command((path, *words), path, self._changes() if self._draw.random() < 0.9 else {}))

    def _go_back(self, path):
        self._submit(Command((path, "--from-step", self._draw.choice([2, 4, 6, 8])), path, self._changes()))

    def _branch(self, path):
        child, changes = self._any_path(), {"train.steps": 10 + next(self._numbers)}
        self._submit(Command((path, "--branch", child.name), child, changes, parent_path=path))

    def _stop(self, path):
        self._start(Command(("stop", path), path, {}))

    def _save(self, path):
        self._start(Command(("save", path, *self._draw.choice([(), ("--keep",), ("--step", 4)])), path, {}))

    def _sync(self, path):
        self._start(Command(("sync", path, "--tensorboard", "board"), path, {}))

    def _scancel(self, _path):
        if jobs := [job for job in self._controller.jobs.values() if not job.has_ended]:
            self._controller.cancel(job := self._draw.choice(jobs))
            self._tell(f"scancel {job.id}")

    def _crash(self, _path):
        if actors := self._actors():
            (actor := self._draw.choice(actors)).kill()
            self._tell(f"kill {actor.log.name}")
            self._ended(actor)

    def _lose_file(self, path):
        model, files = self._models[path], sorted(each for each in path.rglob("*") if not each.is_dir())
        # Each kind of file is as likely as any other, however many the run has of it.
        name = self._draw.choice(sorted({file.name for file in files}))
        self._tell(f"rm {(file := self._draw.choice([file for file in files if file.name == name]))}")
        if name == training.WEIGHTS:
            model.permanent.discard(file.read_text())
        elif name == "manifest.json" and file.with_name(training.WEIGHTS).exists():
            model.permanent.discard(file.with_name(training.WEIGHTS).read_text())
        file.unlink()
        model.has_lost_a_file = True

    def _move(self, path):
        if not (target := self._any_path()).exists():
            self._tell(f"mv {path.name} {target.name}")
            self._models[path.rename(target)] = self._models.pop(path)

    def _copy(self, path):
        if not (target := self._any_path()).exists():
            self._tell(f"cp -a {path.name} {target.name}")
            self._models[shutil.copytree(path, target, symlinks=True)] = self._models[path].copied()
            # The copy keeps the submission of a command that is under way, even if the original then takes it back.
            for command in (each for each in self._commands.values() if each.model is self._models[path]):
                in_force = self._models[target].in_force
                for key in [key for key in in_force if key in command.changes or "--update" in command.words]:
                    del in_force[key]

    def _delete(self, path):
        self._tell(f"rm -r {path.name}")
        shutil.rmtree(path)
        del self._models[path]

    def _any_path(self):
        return self._directory / self._draw.choice(NAMES)

    def _changes(self):
        """No value comes twice, so each tells which command set it."""
        number = next(self._numbers)
        values = {"job.retries": 2 + number, "job.max_excluded": 20 + number, "job.time": f"{number:02}:00:00"}
        values |= {"optim.clip": 1.0 + number, "train.seed": 100 + number, "train.steps": 10 + number}
        return dict([self._draw.choice(list(values.items()))])

    def _submit(self, command):
        command.words = ("submit", *command.words, *(f"{key}={value}" for key, value in command.changes.items()))
        self._start(command)

    def _start(self, command):
        work = partial(staffel.main, list(map(str, command.words)), standalone_mode=False)
        actor = Actor(work, self._directory / f"command-{len(self.story)}.log", {})
        self._commands[actor] = command
        self._tell(f"{actor.log.name}: {' '.join(map(str, command.words))}")

    def _actors(self):
        return [*self._commands, *(job.actor for job in self._controller.jobs.values() if job.actor)]

    def _job_of(self, actor):
        return next((job for job in self._controller.jobs.values() if job.actor is actor), None)

    def _move_someone(self):
        """Let a process move a few times, or start a job. Returns False once there is nothing left to do."""
        if not (choices := [*self._actors(), *self._controller.ready()]):
            return False
        actor = choice if isinstance(choice := self._draw.choice(choices), Actor) else self._start_job(choice)
        for _ in range(self._draw.choice([1, 1, 2, 3, 6, 20])):
            if actor and actor.status is None:
                self._move_once(actor)
        return True

    def _start_job(self, job):
        self._tell(f"job {job.id} of {job.script.parent} starts")
        if not (logs := job.script.parents[2] / "jobs").is_dir():
            job.state = "FAILED"
            return None
        (log := logs / f"{job.id}.log").touch()
        variables = {"SLURM_JOB_ID": job.id, "SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}
        variables |= {"STAFFEL_SUBMISSION": job.claim} if job.claim else {}
        job.state, job.actor = "RUNNING", Actor(partial(training.run_job, job.script), log, variables)
        return job.actor

    def _move_once(self, actor):
        job, command = self._job_of(actor), self._commands.get(actor)
        if actor.request and actor.answer is None:
            owner = job or command.model or self._models.get(command.path)
            mishap = self._draw.choices([None, "refusal", "silence"], [92, 6, 2])[0]
            actor.answer = self._controller.answer(*actor.request, owner and owner.family, mishap)
            self._tell(f"  {actor.log.name}: {' '.join(actor.request[0])[:60]} -> {actor.answer!r:.60}")
            self._counts["calls to Slurm"] += 1
            return
        if command and command.parent_path and not actor.has_moved:
            command.parent = self._models.get(command.parent_path)
        before = command and self._submissions(command.path)
        terminate = bool(job and job.state == "COMPLETING" and not job.is_told and actor.has_moved)
        if terminate:
            job.is_told = True
        actor.move(self._hear, terminate=terminate)
        self._look_at_directories()
        if command and command.path in self._models and self._submissions(command.path) - before:
            self._won(command)
        if actor.status is not None:
            self._ended(actor)
        self._check()

    def _submissions(self, path):
        return {each.name for each in path.glob("submissions/[0-9]*") if each.is_dir()}

    def _look_at_directories(self):
        for path in (self._directory / name for name in NAMES):
            if not path.exists():
                assert path not in self._models or not self._models.pop(path).has_saved, f"{path} has vanished."
            elif path not in self._models and self._submissions(path):
                self._models[path] = self._new_model(path)
        for archive in self._directory.glob("archive/*/archive.json"):
            if archive.parent not in self._archives:
                owner = self._models[self._directory / json.loads(archive.read_text())["run_dir"]]
                self._archives[archive.parent] = Model(owner.family, owner.lineages, owner.accepted_data)

    def _new_model(self, path):
        """A run whose directory is gone comes back from its archive, as it was at the last update of that."""
        for place, archive in self._archives.items():
            firsts = [[each.read_text() for each in it.glob("submissions/1/identity.json")] for it in (path, place)]
            if firsts[0] == firsts[1]:
                return Model(archive.family, set(archive.lineages), list(archive.accepted_data))
        return Model(object())

    def _won(self, command):
        command.model, command.number = self._models[command.path], next(self._numbers)
        if command.parent:
            command.model.lineages |= command.parent.lineages
            command.model.accepted_data += command.parent.accepted_data
        if "--accept-changes" in command.words and (spec := stored_spec(command.path)):
            command.model.accepted_data.append([each.path for each in spec.data.sets])

    def _hear(self, actor, kind, path, **facts):
        assert path in self._models, f"One writer: a job writes to {path}, where no run lies."
        job, model = self._job_of(actor), self._models[path]
        self._counts[f"{kind}s of ranks"] += 1
        if kind == "start":
            self._tell(f"  job {job.id} trains in {path.name} from {facts['found']}")
            model.check_start(job, **facts)
        elif kind == "end":
            model.permanent |= set(facts["last"])
        else:
            model.check_write(job)
            model.has_saved |= kind == "save"

    def _ended(self, actor):
        self._tell(f"  {actor.log.name} ends with {actor.status}")
        is_sound = not any(model.has_lost_a_file for model in self._models.values())
        if job := self._job_of(actor):
            assert not (actor.crash and is_sound), actor.crash
            ends = {0: "COMPLETED", -9: "NODE_FAIL"}
            job.actor, job.state = None, "CANCELLED" if job.state == "COMPLETING" else ends.get(actor.status, "FAILED")
            return
        assert not actor.crash, actor.crash
        command = self._commands.pop(actor)
        self._counts[f"{command.words[0]} exits {actor.status}"] += 1
        if command.words[0] == "submit":
            self._judge(command, actor.status)

    def _judge(self, command, status):
        """Exit status 0 puts the changes in force, and 2 must have left them out. With any other, either may be."""
        model = command.model
        if status == 2 and (spec := stored_spec(command.path)):
            for key, value in command.changes.items():
                assert operator.attrgetter(key)(spec) != value, f"In force: {key}={value} was refused."
        assert model or status != 0 or not command.changes, "In force: a change exited 0 and stored nothing."
        if not model or status == 2:
            return
        # A copy that was made after the command had won holds its submission too.
        for each in (each for each in self._models.values() if each.family is model.family):
            named = [key for key in each.in_force if key in command.changes or "--update" in command.words]
            for key in (key for key in named if each.in_force[key][0] < command.number):
                del each.in_force[key]
        later = [each for each in self._finished if each.model is model and each.number > command.number]
        for key, value in command.changes.items() if status == 0 else ():
            if not any(key in each.changes or "--update" in each.words for each in later):
                model.in_force[key] = command.number, value
        self._finished.append(command)

    def _check(self):
        for path, model in (*self._models.items(), *self._archives.items()):
            model.check_permanent(path)
        pending = [command.model.family for command in self._commands.values() if command.model]
        for path, model in self._models.items():
            if model.family not in pending and (spec := stored_spec(path)):
                if model.has_lost_a_file and any(path.glob("submissions/*.withdrawn")):
                    # A change that cannot start for a lost file is withdrawn with a warning, as documented.
                    model.in_force.clear()
                model.check_in_force(spec)

    def _tell(self, line):
        self.story.append(line.replace(f"{self._directory}/", ""))


def run_sequences(root, first_seed, count):
    """Return the counts of what happened, and the first fault of each seed that has one. Its directory stays."""
    (tools := root / f"tools-{first_seed}").mkdir(parents=True)
    (tools / "sbatch").touch(0o755)
    for name, offset in (("one", 0), ("two", 50)):
        write_token_file(str(tools / name), [np.arange(50) + offset] * 40, 99)
    (spec := tools / "spec.yaml").write_text(SPEC.format(root=tools))
    os.environ.update(PATH=f"{tools}:{os.environ['PATH']}", XDG_CONFIG_HOME=str(tools), SLURM_CONF=str(spec))
    for name in ("submit", "display.submit_text", "run.stop", "run.save", "run.sync"):
        importlib.import_module(f"staffel.cli.{name}")
    for name in ("planner", "run_updates"):
        importlib.import_module(f"staffel.workloads.megatron.{name}")
    training.install()
    counts, faults = Counter(), {}
    for seed in range(first_seed, first_seed + count):
        (directory := root / f"seed-{seed}").mkdir()
        os.chdir(directory)
        os.environ["XDG_STATE_HOME"] = str(directory)
        sequence = Sequence(spec, directory, seed, counts)
        try:
            sequence.run()
        except AssertionError as fault:
            faults[seed] = str(fault)
            (directory / "story.txt").write_text("\n".join([*sequence.story, str(fault), ""]))
            print(seed, fault, file=sys.stderr, flush=True)
        else:
            os.chdir(root)
            shutil.rmtree(directory)
    return {"counts": counts, "faults": faults}
