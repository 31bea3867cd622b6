"""Finds the keys that tell runs apart, without names, paths and other bookkeeping."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from staffel.errors import StaffelError
from staffel.report.comparison.history import RunHistory
from staffel.report.comparison.validated_data import ValidatedData
from staffel.run.events import Branched
from staffel.spec.schema.keys import derived_keys, leaves, section_keys
from staffel.spec.schema.trainer import Spec
from staffel.spec.secret_detection import SecretMasker

SEED = "train.seed"
# The sections and keys that decide what is trained. A plug-in's section does too.
_TRAINING_SECTIONS = ("init_from", "model", "lora", "parallel", "train", "optim", "spikes", "megatron")
_TRAINING_KEYS = ("data.phases", "data.skip_long")
_FILLED_IN = {*derived_keys(Spec), "optim.warmup_steps", "optim.cooldown_steps", "optim.decay_start"}
_FILLED_IN |= {"optim.earlier", "optim.rewarm_start", "optim.rewarm_from", "train.tokens"}


def differing_keys(histories: Sequence[RunHistory], swept_keys: Collection[str]) -> list[dict[str, Any]]:
    """Return each run's values of the keys that differ. A run without a spec has none."""
    names = _Names()
    settings = [_settings(history, history.spec, swept_keys, names) for history in histories if history.spec]
    columns = {key: [repr(one.get(key)) for one in settings] for key in {key: 0 for one in settings for key in one}}
    keys = [key for key, column in columns.items() if len(set(column)) > 1 and key != "optim.earlier"]
    if _FILLED_IN & set(keys):
        chosen = {*swept_keys, *(key for history in histories if history.spec for key in _chosen_keys(history))}
        # A key that only follows from the others, as the decay's end does from the length, says nothing new.
        for key in [key for key in reversed(keys) if key in _FILLED_IN - chosen]:
            others = [columns[other] for other in keys if other not in (key, SEED)]
            if others and len(set(zip(*others, strict=True))) == len(set(zip(*others, columns[key], strict=True))):
                keys.remove(key)
    shown = iter([_shown(one, keys) for one in settings])
    return [next(shown) if history.spec else {} for history in histories]


class _Names:
    """Gives the same content one name in all runs, and other content another."""

    def __init__(self) -> None:
        self._given: dict[object, dict[object, str]] = {}

    def of(self, kind: object, content: object, name: str) -> str:
        given = self._given.setdefault(kind, {})
        if content not in given:
            taken = sum(other == name or other.startswith(f"{name} #") for other in given.values())
            given[content] = f"{name} #{taken + 1}" if taken else name
        return given[content]


def _settings(history: RunHistory, spec: Spec, swept_keys: Collection[str], names: _Names) -> dict[str, Any]:
    """Return the keys that decide what the run trains. Data, tokenizer and plug-ins are named by their content."""
    # A run from `--branch` has its parent's keys, so the parent's path says nothing more.
    is_branch, own_sections = history.events.has(Branched) and spec.init_from.load == "all", section_keys(Spec)
    settings = {}
    for path, value in leaves(dataclasses.asdict(spec)):
        key, section = ".".join(path), path[0]
        is_training = section in _TRAINING_SECTIONS or section not in own_sections or key in _TRAINING_KEYS
        is_own_path = isinstance(value, str) and value.startswith(f"{history.run.path}/")
        if (is_training and not is_own_path) or key in swept_keys:
            settings[key] = value
    if is_branch:
        settings |= {f"init_from.{name}": value for name, value in vars(type(spec.init_from)()).items()}
    settings["data.sets"] = _blend(history.data, names)
    if history.data and history.data[0].tokenizer_key:
        data = history.data[0]
        name = data.tokenizer.name if data.tokenizer else str(spec.data.tokenizer)
        short = str(Path(*Path(name).parts[-2:])) if name.startswith("/") else name
        settings["data.tokenizer"] = names.of("tokenizer", data.tokenizer_key, short)
    settings["plugins"] = _plugins(history, names) if spec.plugins else None
    return settings


def _blend(datasets: Sequence[ValidatedData], names: _Names) -> str:
    shares = {
        names.of(("data", data.tokenizer_key), data.dataset.fingerprint, data.dataset.name): data.dataset.weight
        for data in datasets
        if data.dataset.weight
    }
    return ", ".join(f"{name} {100 * shares[name] / sum(shares.values()):.4g}%" for name in sorted(shares))


def _plugins(history: RunHistory, names: _Names) -> str | None:
    with suppress(OSError, StaffelError):
        plugins = history.run.require_submission().read("plugins")["plugins"]
        return ", ".join(names.of("plugin", plugin["digest"], Path(plugin["original"]).name) for plugin in plugins)
    return None


def _chosen_keys(history: RunHistory) -> list[str]:
    with suppress(OSError, StaffelError):
        return list(history.run.require_submission().read("origins")["chosen"])
    return []


def _shown(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return these keys' values, with whatever may be a secret masked."""
    masker, shown = SecretMasker([]), {}
    for key in keys:
        value = settings.get(key)
        text = value if isinstance(value, str) else json.dumps(value)
        masked = masker.mask_value(key, text) if isinstance(value, str | list) else text
        shown[key] = value if masked == text else masked
    return shown
