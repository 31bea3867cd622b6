"""Recognises what may be a secret, and masks it in all that leaves the run directory: a report, and W&B's config."""

import re
from collections.abc import Iterable
from typing import Any

from staffel.spec.schema.keys import leaves

MASK = "••••"
# Not `train.tokens`, `data.tokenizer` or TOKENIZERS_PARALLELISM.
_WORD = r"(?:secrets?|passw(?:or)?ds?|passphrase|credentials?|webhook|token|key|(?<![a-z])(?:pass|pwd?|pat|auth|dsn))"
_NAME = rf"{_WORD}(?![a-z])[\w.-]{{0,60}}"
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)
# Nothing tells a secret from a setting, so only the variables that are known to be settings keep their values.
_SETTINGS = "NCCL|RCCL|GLOO|UCX|FI|CUDA|CUBLAS|CUDNN|NVTE|TORCH|PYTORCH|TRITON|OMP|MKL|HSA|HIP"
_FREE_TEXT = re.compile(
    r"job\.setup|.*\.sbatch\.export|notify\.(command|mail)|checkpoint\.after_export|container\.options"
    rf"|(site\.)?env\.(?!({_SETTINGS})_).*"
)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"']+)"""
# Of each, the first group stays.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^/\s]+(?=@)",
        r"((?<![\w./:-])[\w.-]{1,60}:)[^\s/@\"']+(?=@(?!sha256:)\w)",
        # A webhook's path is its password.
        r"(\bhttps?://[^/?\s\"']+[/?])[^\s\"']+",
        r"(\b(?:bearer|basic|authorization: *token) +)[\w.~+/=-]{6,}",
        rf"({_NAME}[\"']? ?= ?|{_NAME}[\"']?: ?(?=[\"']|(?=\S{{6}})\S*\d)|--[\w-]{{0,40}}{_NAME} +){_VALUE}",
        r"(\s(?:-u|--user) *[\"']?[\w.@-]+:)[^\s\"']+",
        rf"(\bsshpass +-p *|\blogin +(?:\S+ +){{0,6}}?-p *|\bwandb +login +(?:--\w+ +)*){_VALUE}",
        r"()\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v\d_|AKIA|eyJ)[\w.-]{16,}",
        r"()(?<![a-z0-9])(?=[a-z]*\d)(?=\d*[a-z])[a-z0-9]{28,}",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[^-]+",
    )
]
_CERTAIN = re.compile(
    rf"://[^/\s:]+:[^/\s]+@|(?<![/\w-])(?:hf_|ghp_)[a-z0-9]{{30}}|{_WORD}=[^/$\s,]{{8}}", re.IGNORECASE
)
# A shorter value, such as `1` or `true`, would be found in any text.
_LEAST_LETTERS = 8


class Censor:
    def __init__(self, specs: Iterable[dict[str, Any]]) -> None:
        """What any of the run's specs has under a masked key is masked wherever it turns up, unless it is a path."""
        values = [(".".join(path), value) for spec in specs for path, value in leaves(spec)]
        known = {
            str(each)
            for key, value in values
            for each in (value if isinstance(value, list) else [value])
            if _SECRET_NAME.search(key) or (is_secret(key) and not str(each).startswith("/"))
        }
        self._known = sorted((value for value in known if len(value) >= _LEAST_LETTERS), key=len, reverse=True)

    def text(self, text: str) -> str:
        for value in self._known:
            text = text.replace(value, MASK)
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{MASK}", text)
        return text

    def value(self, key: str, text: str) -> str:
        return MASK if is_secret(key) else self.text(text)

    def change(self, text: str) -> str:
        """As `submit` words it: `key: old -> new`."""
        key, colon, rest = text.partition(": ")
        return f"{key}: {self.value(key, rest)}" if colon else self.text(text)


def is_secret(key: str) -> bool:
    """Whether the whole value of this dotted key is masked."""
    return bool(_SECRET_NAME.search(key) or _FREE_TEXT.fullmatch(key))


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def is_setting_name(variable: str) -> bool:
    """Whether the variable is one of a library's whose settings are known to be no secrets."""
    return bool(re.match(rf"({_SETTINGS})_", variable))


def may_hold_credential(text: str) -> bool:
    """Whether the text looks as if it had a password, a token or a webhook in it. This errs towards yes."""
    return any(pattern.search(text) for pattern in _PATTERNS)


def holds_credential(text: str) -> bool:
    """Whether the text has a password or a token in it, surely enough to refuse it for that."""
    return bool(_CERTAIN.search(text))
