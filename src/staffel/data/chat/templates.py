"""Chat templates, with the names and settings that transformers gives them. They are others' code, so in a sandbox."""

import json
import multiprocessing
import resource
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from staffel.errors import InputError

# What a template may take to be compiled, or to render one conversation. The time is the processor's.
MOST_SECONDS = 5.0
MOST_MEMORY_BYTES = 1 << 30
# The most that a template may add to a conversation's own text. A tokenizer needs 100 bytes for each character.
MOST_CHARACTERS = 1 << 24
# A worker that has not heeded its time limit, within one call into C, is killed after so many times that limit.
_KILL_FACTOR = 4
# Unicode keeps these for a program's own use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"


class _TimeIsUp(BaseException):
    """Jinja passes over some ordinary exceptions."""


class _Generation(Extension):
    """`{% generation %}`, with which a template says what the assistant writes."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_block"), [], [], body).set_lineno(line)

    def _block(self, caller: Any) -> str:
        return caller()


class _MarkedGeneration(_Generation):
    def _block(self, caller: Any) -> str:
        return OPEN + caller() + CLOSE


@lru_cache
def compiled(source: str, *, marks_generation: bool = False) -> Template:
    extensions = [_MarkedGeneration if marks_generation else _Generation, loopcontrols]
    # Without the optimizer, and with a `finalize` that needs the context, compiling evaluates no expression.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=extensions,
        optimized=False,
        finalize=pass_context(lambda _, value: value),
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    with _within_bounds():
        return environment.from_string(source)


def render(source: str, variables: Mapping[str, Any], *, marks_generation: bool = False) -> str:
    """Raises InputError if the template exceeds a bound, which is the template's fault and not one example's."""
    template = compiled(source, marks_generation=marks_generation)
    with _within_bounds():
        text = template.render(variables)
    if len(text) > MOST_CHARACTERS and len(text) > MOST_CHARACTERS + len(repr(variables)):
        raise _refusal(f"adds more than {MOST_CHARACTERS:,} characters to an example")
    return text


@contextmanager
def _within_bounds() -> Iterator[None]:
    try:
        with _memory_limit(), _time_limit():
            yield
    except _TimeIsUp:
        raise _refusal(f"takes more than {MOST_SECONDS:g} seconds for one example") from None
    except MemoryError:
        raise _refusal(f"takes more than {MOST_MEMORY_BYTES >> 30} GiB of memory for one example") from None


@contextmanager
def _memory_limit() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm", "rb", buffering=0) as sizes:  # noqa: PTH123
        limit = int(sizes.read(64).split()[0]) * resource.getpagesize() + MOST_MEMORY_BYTES
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def _time_limit() -> Iterator[None]:
    """Only the main thread gets signals. Examples are rendered in those of worker processes."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, _time_is_up)
    timers = {signal.ITIMER_VIRTUAL: MOST_SECONDS}
    if multiprocessing.parent_process():
        timers[signal.ITIMER_PROF] = _KILL_FACTOR * MOST_SECONDS
    try:
        for timer, seconds in timers.items():
            signal.setitimer(timer, seconds)
        yield
    finally:
        for timer in timers:
            signal.setitimer(timer, 0)
        signal.signal(signal.SIGVTALRM, handler)


def _time_is_up(*_: object) -> NoReturn:
    raise _TimeIsUp


def _refusal(fault: str) -> InputError:
    return InputError(f"The chat template {fault}. Mend it, or name another.")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own sorts the keys, and escapes for HTML. `cls` and `default` would be called outside the sandbox."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
