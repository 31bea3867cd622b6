"""Tokenises files of examples on the login node, into the run's own data."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from staffel.bundled.extras import install_extra
from staffel.data.chat.chat_encoder import with_chat_template
from staffel.data.chat.record_layouts import UNKNOWN_LAYOUT
from staffel.data.model_files import expand_user
from staffel.data.provenance import SUFFIX, Provenance
from staffel.data.tokenfile import TokenFile
from staffel.data.tokenize.inputs import find_inputs
from staffel.data.tokenize.pipeline import Reporter, TokenizeTask, tokenize, usable_cores
from staffel.data.tokenize.records import EXAMPLE_UNIT, holds_examples
from staffel.data.tokenizer.encoding import load_tokenizer
from staffel.errors import InputError
from staffel.run.directory import Run
from staffel.spec.findings import Findings
from staffel.spec.notation import format_bytes
from staffel.spec.schema.trainer import Spec
from staffel.storage.run_transfer import record_sources
from staffel.storage.token_header import SUFFIXES

# A login node is shared, and the work is lost if the submit is refused.
_MOST_WORKERS, _MOST_BYTES = 8, 2_000_000_000


def open_examples(path: str, spec: Spec, workshop: Path, findings: Findings, key: str) -> TokenFile | None:
    """The run's copy, if the files are as they were or gone. Otherwise a new one, in `workshop`."""
    data, own = spec.data, Run(Path(spec.run_dir)).data_dir
    pattern = str(Path(data.root or "/", expand_user(path)))
    stem = f"examples-{_digest(pattern, data.tokenizer, data.chat_template)}"
    try:
        inputs = find_inputs([pattern])[0]
        sources = [*inputs, *map(Path, filter(None, [data.chat_template]))]
        name = f"{stem}-{_digest([(it.name, it.stat().st_size, it.stat().st_mtime_ns) for it in sources])}"
    except (InputError, OSError) as error:
        fault = f"there is no chat template at {error.filename}." if isinstance(error, OSError) else str(error)
        if not (copies := sorted(own.glob(f"{stem}-*{SUFFIX}"), key=lambda each: each.stat().st_mtime_ns)):
            findings.error_unless_dry_run((key, "data.root", "data.chat_template"), f"{fault} Correct the path.")
            return None
        findings.warn(key, f"{fault} The run goes on with the examples that it has.")
        return TokenFile.open(str(copies[-1]).removesuffix(SUFFIX))
    if done := next((each for each in (own, workshop) if (each / (name + SUFFIX)).exists()), None):
        return TokenFile.open(str(done / name))
    _check_inputs(inputs, spec)
    if not findings.dry_run:
        install_extra("data")
    try:
        tokenizer = load_tokenizer(data.tokenizer or "", None if data.eod is None else str(data.eod))
    except InputError as error:
        findings.error_unless_dry_run("data.tokenizer", str(error))
        return None
    order = TokenizeTask(list(map(str, inputs)), str(workshop / name), unit=EXAMPLE_UNIT)
    watcher = Reporter(broken_record_advice="Mend it, or make the set with `staffel tokenize --skip-broken`.")
    tokenizer = with_chat_template(tokenizer, data.chat_template, "data.chat_template")
    _report_counts(path, tokenize(order, tokenizer, min(usable_cores(), _MOST_WORKERS), watcher), findings, key)
    record_sources(workshop / name, sources)
    return TokenFile.open(order.prefix)


def adopted(file: TokenFile, spec: Spec, workshop: Path) -> TokenFile:
    """A branch gets a copy of what its parent has made, so that the parent may be deleted."""
    source, own = Path(file.prefix), Run(Path(spec.run_dir)).data_dir
    if source.parent == own or source.parent.name != own.name or not source.name.startswith("examples-"):
        return file
    for suffix in (*SUFFIXES, SUFFIX):
        shutil.copyfile(file.prefix + suffix, workshop / (source.name + suffix))
    record_sources(workshop / source.name, [Path(file.prefix + suffix) for suffix in SUFFIXES])
    return TokenFile.open(str(workshop / source.name))


def _check_inputs(inputs: Sequence[Path], spec: Spec) -> None:
    if not holds_examples(inputs[0]):
        raise InputError(
            f"{inputs[0]} {UNKNOWN_LAYOUT}. For plain text, make token files with `staffel tokenize`, and name those."
        )
    if (size := sum(path.stat().st_size for path in inputs)) > _MOST_BYTES:
        raise InputError(
            f"{format_bytes(size)} of examples are too many for `submit`. "
            "Make token files with `staffel tokenize`, and name those."
        )
    if not spec.data.tokenizer:
        raise InputError("examples need a tokenizer. Set data.tokenizer.")


def _report_counts(path: str, made: Provenance, findings: Findings, key: str) -> None:
    if made.empty:
        counts = f"{made.empty:,} of the {made.empty + made.documents:,}"
        findings.warn(key, f"{counts} examples in {path} have no answer, and are left out.")
    if made.special_tokens:
        kept = "kept as text. If they are meant as tokens, make the set with `staffel tokenize --special-tokens`"
        findings.warn(key, f"Spellings of special tokens in {path}: {made.special_tokens:,}, {kept}.")
    if made.unknown_tokens:
        findings.warn(
            key, f"Unknown tokens in {path}, for text that the tokenizer cannot spell: {made.unknown_tokens:,}."
        )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]
