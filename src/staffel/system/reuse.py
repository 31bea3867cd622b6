"""Lets a command that checks many runs do their common slow work once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_RESULTS: ContextVar[dict[tuple[object, str], Any] | None] = ContextVar("results", default=None)


@contextmanager
def reusing_results() -> Iterator[None]:
    """Within the block, a `reusable` function runs once for the same arguments. Outside, it runs every time."""
    token = _RESULTS.set({})
    try:
        yield
    finally:
        _RESULTS.reset(token)


def first_given(key: object, value: Result) -> Result:
    """Return the first value that the block has given with this key. Outside a block, that is always `value`."""
    results = _RESULTS.get()
    return value if results is None else results.setdefault((first_given, repr(key)), value)


def try_link(original: Path, link: Path) -> bool:
    """Make a hard link in place of a copy, and return whether the file system has allowed it."""
    try:
        link.hardlink_to(original)
    except OSError:
        return False
    return True


def reusable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function whose result nobody changes, and follows from its arguments' `repr` for the time of a command."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if (results := _RESULTS.get()) is None:
            return function(*arguments, **options)
        key = function, repr((arguments, options))
        if key not in results:
            results[key] = function(*arguments, **options)
        return results[key]

    return call
