"""How every command prints, and how it fails."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from staffel.errors import StaffelError, StorageError, explained

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and all else on stderr.")


class Command(click.Command):
    """Turns a failure that Staffel can explain into its message and exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            except OSError as error:
                if isinstance(error, BrokenPipeError):
                    raise
                raise StorageError(explained(error)) from error
        except StaffelError as error:
            click.echo(str(error), err=True)
            if ctx.params.get("as_json"):
                print_json({"error": str(error)})
            ctx.exit(error.exit_status)


def say(text: str) -> None:
    """Text for people, which `--json` keeps off standard output."""
    click.echo(text, err=click.get_current_context().params.get("as_json", False))


def warn(*warnings: str) -> None:
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)


def print_json(content: dict[str, Any]) -> None:
    click.echo(json.dumps(content, indent=1))


def command_line(*words: object) -> str:
    """A staffel command that works as printed, also where it is not on the PATH."""
    program = Path(
        os.environ.get("STAFFEL_COMMAND") or shutil.which("staffel") or Path(sys.argv[0]).with_name("staffel")
    )
    typed = "staffel" if str(program) == shutil.which("staffel") else _short(program)
    return shlex.join([typed, *(_short(word) if isinstance(word, Path) else str(word) for word in words)])


def _short(path: Path) -> str:
    relative = os.path.relpath(path)
    if relative.startswith(".."):
        return str(path)
    return relative if "/" in relative else f"./{relative}"
