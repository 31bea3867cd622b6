"""Prints the commands' text, JSON and errors."""

import json
import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from staffel.cli.display.terminal import cleaning_up_on_signals, harmless_lines, prepare_streams
from staffel.errors import InputError, StaffelError, StorageError, explained

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and all else on stderr.")


class Command(click.Command):
    """A click command that turns a failure which Staffel can explain into its message and exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        prepare_streams()
        try:
            with cleaning_up_on_signals():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if not (failure := _as_staffel_error(error)):
                raise
        # The output itself may be what failed.
        with suppress(OSError):
            click.echo(harmless_lines(str(failure)), err=True)
            if ctx.params.get("as_json"):
                print_json({"error": str(failure)})
        ctx.exit(failure.exit_status)


def _as_staffel_error(error: Exception) -> StaffelError | None:
    """Return the error with a message for the user, or None if it is a bug."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, OSError) and not _has_current_directory():
        return InputError("The current directory has been deleted. Change to one that exists.")
    # pathlib has no error classes for these.
    if isinstance(error, RuntimeError) and "home directory" in str(error):
        return InputError("A path needs a home directory that is unknown. Set HOME, and check any ~name in your paths.")
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):
        return InputError(f"{error}.")
    if isinstance(error, UnicodeEncodeError):
        text = ascii(error.object[max(0, error.start - 40) : error.end + 40])
        return InputError(f"{text} cannot be written in {error.encoding}. Use a UTF-8 locale, and names in UTF-8.")
    if isinstance(error, OSError):
        return StorageError(explained(error))
    return error if isinstance(error, StaffelError) else None


def _has_current_directory() -> bool:
    with suppress(FileNotFoundError):
        return bool(Path.cwd())
    return False


def say(text: str) -> None:
    """Print text for the user. With `--json` it goes to stderr."""
    click.echo(harmless_lines(text), err=click.get_current_context().params.get("as_json", False))


def warn(*warnings: str) -> None:
    for warning in warnings:
        click.echo(harmless_lines(f"warning: {warning}"), err=True)


def print_json(content: dict[str, Any]) -> None:
    click.echo(json.dumps(content, indent=1))


def command_line(*words: object) -> str:
    """Return a staffel command line that works as printed, even if staffel is not on the PATH."""
    program = Path(
        os.environ.get("STAFFEL_COMMAND") or shutil.which("staffel") or Path(sys.argv[0]).with_name("staffel")
    )
    typed = "staffel" if str(program) == shutil.which("staffel") else _short_path(program)
    return shlex.join([typed, *(_short_path(word) if isinstance(word, Path) else str(word) for word in words)])


def _short_path(path: Path) -> str:
    relative = os.path.relpath(path)
    if relative.startswith(".."):
        return str(path)
    return relative if "/" in relative else f"./{relative}"
