"""Checks what only shows among several runs: their site, their code, and the places that they write to."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from staffel.experiments.sweep.messages import Messages
from staffel.run.sweep import Sweep
from staffel.spec.schema.launch import LaunchSpec
from staffel.submit.frozen_code import installed_digest
from staffel.submit.proposal import Proposal
from staffel.workloads.command.checks import command_words

# The options that name where Megatron-LM, transformers, torchtitan and many other scripts save.
_OUTPUT_OPTION = re.compile(r"--(save|out|output|(save|out|output|checkpoint|ckpt)[-_]?dir|job\.dump[-_]folder)")
_OWN_PLACE = "Give each run its own, such as ${run_dir}/out."


def check_among_runs(sweep: Sweep, proposals: Mapping[str, Proposal], errors: Messages, warnings: Messages) -> None:
    earlier = next(filter(None, (sweep.run(member).last_submission() for member in sweep.members)), None)
    sites = {proposal.spec.site.name for proposal in proposals.values()}
    sites |= {earlier.launch_spec().site.name} if earlier else set()
    has_other_code = earlier and earlier.has("source") and earlier.read("source")["digest"] != installed_digest()
    for name, proposal in proposals.items():
        if len(sites) > 1:
            errors.add(name, [f"A sweep runs at one site, not at {' and '.join(sorted(sites))}. Use a --dir for each."])
        if has_other_code and not proposal.code.kept_from and proposal.planner.resume_step is None:
            warnings.add(name, ["Staffel has changed since the sweep's first run, and new runs get the installed one."])
    if any(not proposal.spec.uses_trainer for proposal in proposals.values()):
        _check_outputs(sweep, proposals, errors, warnings)


def _check_outputs(sweep: Sweep, proposals: Mapping[str, Proposal], errors: Messages, warnings: Messages) -> None:
    """Refuse scripts that save to the same directory, since each would resume from the others' checkpoints."""
    stored = {member.name: sweep.run(member).last_submission() for member in sweep.members}
    specs = {name: last.launch_spec() for name, last in stored.items() if last}
    specs |= {name: proposal.spec for name, proposal in proposals.items()}
    users = Counter(place for spec in specs.values() for place in _outputs(spec))
    for name in proposals:
        outputs = _outputs(specs[name])
        shared = [place for place in outputs if users[place] > 1]
        errors.add(name, [f"workload.command has several runs save to {place}. {_OWN_PLACE}" for place in shared])
        if not outputs and not _names_its_run(specs[name]):
            text = "workload.command does not name the run, so all runs may save to the same directory."
            warnings.add(name, [f"{text} {_OWN_PLACE} The script may also read $STAFFEL_RUN_DIR."])


def _outputs(spec: LaunchSpec) -> set[Path]:
    """Return the directories that the script saves to. One with a variable is known only on a node."""
    words = [part for word in command_words(spec) for part in word.split("=", 1)]
    places = (value for option, value in itertools.pairwise(words) if _OUTPUT_OPTION.fullmatch(option))
    return {Path(spec.workload.directory or "", place) for place in places if not re.search(r"\$|^--", place)}


def _names_its_run(spec: LaunchSpec) -> bool:
    texts = [*command_words(spec), *filter(None, [spec.workload.directory, *spec.env.values()])]
    return any(own in text for own in ("STAFFEL_RUN_DIR", spec.run_dir, spec.name) for text in texts)
