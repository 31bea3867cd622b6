"""Finds the options with which a preset's trainer could not save, or would not resume."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from staffel.spec.findings import Findings
from staffel.spec.schema.launch import LaunchSpec
from staffel.workloads.command.checks import command_words
from staffel.workloads.command.presets import presets

_KEY = "workload.command"
# A variable, a substitution or a file in a word of its own, which may stand for any options.
_EXPANSION = re.compile(r"\$\w+|\$\{[^}]*\}|\$@|\$\(.*|`.*|@.*|--yaml-cfg")
_TOML_ENABLES_CHECKPOINTS = re.compile(
    r"(?m)^\s*(\[checkpoint\].*\n((?!\s*\[).*\n)*?\s*|checkpoint\.)enable\w*\s*=\s*true"
)


def check_preset_options(spec: LaunchSpec, findings: Findings) -> None:
    name = spec.workload.preset or ""
    options, preset = long_options(command_words(spec)), presets().get(name, {})
    for kind, report in (("refused", findings.error), ("doubtful", findings.warn)):
        for option, consequence in preset.get(kind, {}).items():
            if option in options:
                report(_KEY, f"workload.command has {option}, so {consequence}")
    if name == "megatron-lm":
        _check_megatron_values(spec, options, findings)
        if shows_all := shows_all_options(spec):
            _check_megatron_needs(spec, options, findings)
        if spec.workload.stage == "node" and spec.job.nodes > 1 and "--data-cache-path" not in options:
            (findings.error if shows_all else findings.warn)(
                (_KEY, "workload.stage"),
                "with workload.stage=node, Megatron-LM would write its index cache to rank 0's disk, where the other "
                "nodes cannot read it. Give it --data-cache-path, with a directory on a shared file system.",
            )
    elif name == "torchtitan":
        _check_torchtitan_saves(spec, options, findings)


def long_options(words: list[str]) -> dict[str, str]:
    """Return each long option with the word after it. The last one counts, and `_` in a name is read as `-`."""
    options = {}
    for word, following in itertools.pairwise([*words, ""]):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            options[name.replace("_", "-")] = value if equals else following
    return options


def shows_all_options(spec: LaunchSpec) -> bool:
    """Return whether the command itself starts Megatron-LM, with no options hidden in a variable or a file."""
    plain_variables = {*spec.workload.inputs, *(name for name in spec.env if "--" not in (spec.env[name] or ""))}
    words = [word for word in command_words(spec) if word.strip("${}") not in plain_variables]
    is_shell_line = isinstance(spec.workload.command, str)
    is_direct = any(re.fullmatch(r"pretrain_\w+\.py", Path(word).name) for word in words)
    unknown = [word for before, word in itertools.pairwise(["", *words]) if before not in ("--save", "--load")]
    # In a list, one entry stays one word, and `${node:NAME}` is no way to add several options.
    hides_options = any(map(_EXPANSION.fullmatch, unknown)) if is_shell_line else "--yaml-cfg" in words
    return is_direct and not hides_options


def _check_megatron_values(spec: LaunchSpec, options: dict[str, str], findings: Findings) -> None:
    save, load = (options.get(name, "") for name in ("--save", "--load"))
    directory = Path(spec.workload.directory or "")
    # A variable's value is known only on the node.
    is_known = save and load and "$" not in save + load
    if is_known and os.path.realpath(directory / save) != os.path.realpath(directory / load):
        findings.error(
            _KEY,
            f"workload.command saves to {save} but loads from {load}, so no restart would find the run's checkpoints. "
            "Give both the same directory. To begin from other weights, use --pretrained-checkpoint. To continue "
            "another run, link its iter_NNNNNNN into that directory, and copy its latest_checkpointed_iteration.txt.",
        )
    connections = (spec.site.env | spec.env).get("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if connections == "1" and options.keys() & {"--use-torch-fsdp2", "--use-megatron-fsdp"}:
        findings.error(
            _KEY,
            "Megatron-LM's FSDP refuses CUDA_DEVICE_MAX_CONNECTIONS=1, which is the preset's value. "
            "Set `env.CUDA_DEVICE_MAX_CONNECTIONS: null`.",
        )


def _check_megatron_needs(spec: LaunchSpec, options: dict[str, str], findings: Findings) -> None:
    if "--save" not in options:
        findings.warn(_KEY, "workload.command has no --save, so each restart will begin at iteration 0.")
        return
    if "--load" not in options:
        findings.error(
            _KEY,
            "workload.command has --save but no --load, so each restart would begin at iteration 0. "
            f"Add `--load {options['--save']}`. Megatron-LM accepts a directory that does not exist yet.",
        )
    sent, awaited = spec.workload.save_signal, options.get("--exit-signal", "SIGTERM")
    if sent and "--exit-signal-handler" not in options:
        findings.error(
            _KEY,
            "workload.command has no --exit-signal-handler, so Megatron-LM could not save at a stop or a time limit. "
            "Add it, or set `workload.stop_signal: none` to lose the steps since the last save each time.",
        )
    elif sent and awaited != sent.name:
        findings.error(
            (_KEY, "workload.stop_signal"),
            f"Staffel would send {sent.name}, but Megatron-LM waits for {awaited}. "
            "Make workload.stop_signal and --exit-signal agree.",
        )


def _check_torchtitan_saves(spec: LaunchSpec, options: dict[str, str], findings: Findings) -> None:
    """Warn of a config file without checkpoints, as those that come with torchtitan are."""
    config = Path(spec.workload.directory or "") / options.get("--job.config-file", "")
    if any(option.startswith("--checkpoint.enable") for option in options):
        return
    with suppress(OSError):
        if config.is_file() and not _TOML_ENABLES_CHECKPOINTS.search(config.read_text(errors="replace")):
            findings.warn(
                _KEY,
                f"{config} does not enable checkpoints, so each restart will begin at step 0. Add --checkpoint.enable.",
            )
