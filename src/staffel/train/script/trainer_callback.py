"""Makes transformers' Trainer print its steps, and save and exit after a TERM, for the `transformers` preset.

The Trainer's own log lines have no step. Its own `enable_jit_checkpoint` lets each rank save at another step, even in
the middle of one, which gives wrong losses and hangs.
"""

import json
import os
import re
import signal
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

# A step without a loss is printed only if nothing has been for this long.
_QUIET_SECONDS = 2
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# Set in a run that may be resized. It names the file that holds the global batch of each output directory.
_BATCH_FILE = "STAFFEL_BATCH_FILE"
# Marks a checkpoint of such a run as complete, since the number of its random states cannot tell.
_COMPLETE = ".complete"


class EvaluationCallback(TrainerCallback):
    """Shows that an evaluation is alive, also one before or after `train`."""

    def __init__(self) -> None:
        self._printed_at = 0.0

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and time.monotonic() > self._printed_at + _QUIET_SECONDS:
            self._printed_at = time.monotonic()
            print("Trainer: evaluating", flush=True)


class SupervisionCallback(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._got_sigterm = self._is_stopping = False
        self._printed_at, self._earlier_handler = 0.0, signal.getsignal(signal.SIGTERM)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if state.is_world_process_zero and _BATCH_FILE in os.environ:
            _require_same_batch(Path(os.environ[_BATCH_FILE]), args)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        asked = torch.tensor(float(self._got_sigterm), device=args.device)
        if dist.is_initialized():
            dist.all_reduce(asked)
        self._is_stopping = bool(asked) and not control.should_training_stop
        is_last = self._is_stopping or control.should_training_stop
        if not control.should_log and (is_last or control.should_save or self._has_been_quiet()):
            self._print_step(state, {})
        if self._is_stopping:
            # An evaluation takes time, and with save_strategy="best" it would overrule `should_save`.
            control.should_save, control.should_evaluate = True, False

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in (logs or {}):
            self._print_step(state, logs)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The checkpoint is complete only when every rank has written its random state.
        if dist.is_initialized():
            dist.barrier()
        if state.is_world_process_zero and _BATCH_FILE in os.environ:
            with suppress(FileNotFoundError):
                Path(args.output_dir, f"checkpoint-{state.global_step}", _COMPLETE).touch()
        self._print(state, f"saved step {state.global_step}")
        if self._is_stopping:
            # The rest of the script would take the model for the finished one.
            sys.exit(0)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        signal.signal(signal.SIGTERM, self._earlier_handler)
        # Early stopping makes this step the last.
        self._print(state, f"finished at step {state.global_step}")

    def _on_sigterm(self, _number: int, _frame: object) -> None:
        self._got_sigterm = True

    def _has_been_quiet(self) -> bool:
        return time.monotonic() > self._printed_at + _QUIET_SECONDS

    def _print_step(self, state: Any, logs: dict[str, Any]) -> None:
        metrics = [f"{name} {float(logs[name])!r}" for name in ("loss", "grad_norm", "learning_rate") if name in logs]
        self._print(state, " ".join([f"step {state.global_step}/{state.max_steps}", *metrics]))

    def _print(self, state: Any, text: str) -> None:
        self._printed_at = time.monotonic()
        if state.is_world_process_zero:
            print(f"Trainer: {text}", flush=True)


def _require_same_batch(record: Path, args: Any) -> None:
    """Raise an error if the global batch is not that of earlier attempts, which may have had other sizes."""
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    lines = record.read_text().splitlines(keepends=True) if record.exists() else []
    earlier = dict(json.loads(line) for line in lines if line.endswith("\n"))
    if args.output_dir not in earlier:
        earlier[args.output_dir] = batch
        record.write_text("".join(json.dumps(entry) + "\n" for entry in earlier.items()))
    expected = earlier[args.output_dir]
    if batch != expected:
        raise ValueError(
            f"On {args.world_size} ranks, the Trainer's global batch is {batch}, and it was {expected}. "
            "Derive gradient_accumulation_steps from WORLD_SIZE, or set job.min_nodes=null."
        )


def complete_checkpoint(asked: Any, output_dir: str) -> Any:
    """Return the checkpoint to resume from: the one that the script asks for, unless its save was cut short.

    The Trainer writes a checkpoint in place, and `get_last_checkpoint` takes the newest whatever it holds.
    """
    directory = Path(output_dir).resolve()
    found = sorted((path for path in directory.glob("*") if _CHECKPOINT.fullmatch(path.name)), key=_step)
    # Any other directory is the user's choice, and may hold only weights.
    wanted = (found[-1] if asked is True else Path(asked).resolve()) if asked and found else None
    if wanted is None or wanted not in found:
        return asked
    ranks = min(int(os.environ["WORLD_SIZE"]), max(len(_random_states(path)) for path in found))
    newest = next((path for path in reversed(found[: found.index(wanted) + 1]) if _is_complete(path, ranks)), None)
    if newest != wanted:
        print(f"Trainer: {wanted} was cut short, so it starts from {newest or 'step 0'}", flush=True)
    return str(newest) if newest else None


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _random_states(checkpoint: Path) -> list[Path]:
    return list(checkpoint.glob("rng_state*.pth"))


def _is_complete(checkpoint: Path, ranks: int) -> bool:
    """Return whether rank 0 has written its last file, and so many ranks their random states."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return (checkpoint / _COMPLETE).exists() or sum(map(zipfile.is_zipfile, _random_states(checkpoint))) >= ranks
