"""The `staffel` command."""

import importlib

import click

from staffel.cli.version import version_option

# Each command with the package that holds its module, in the order in which `--help` lists them.
_PACKAGE_BY_COMMAND = {
    "submit": "staffel.cli",
    **dict.fromkeys(("status", "logs", "report", "save", "stop", "diagnose"), "staffel.cli.run"),
    **dict.fromkeys(("check", "plan", "bench"), "staffel.cli.setup"),
    **dict.fromkeys(("sweep", "compare", "evaluate", "generate", "ladder", "forecast"), "staffel.cli.experiments"),
    **dict.fromkeys(("tokenize", "shuffle", "stage"), "staffel.cli.data"),
    **dict.fromkeys(("sync", "export"), "staffel.cli.run"),
    **dict.fromkeys(("site", "image", "schema"), "staffel.cli.setup"),
}


class _Commands(click.Group):
    """Imports only the command that was asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_PACKAGE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        package = _PACKAGE_BY_COMMAND.get(cmd_name)
        return getattr(importlib.import_module(f"{package}.{cmd_name}"), cmd_name) if package else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@version_option
def staffel() -> None:
    """Pretrain language models on Slurm clusters from one YAML file."""
