"""The `staffel` command."""

import importlib

import click

from staffel.cli.version import version_option

_COMMANDS = (
    *("submit", "status", "logs", "report", "save", "stop", "diagnose", "check", "plan", "bench"),
    *("tokenize", "shuffle", "stage", "sync", "export", "site", "image", "schema"),
)


class _Commands(click.Group):
    """Imports only the command that was asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"staffel.cli.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@version_option
def staffel() -> None:
    """Pretrain language models on Slurm clusters from one YAML file."""
