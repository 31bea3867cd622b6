"""`staffel schema`."""

import click

from staffel.cli.display.output import Command, print_json
from staffel.spec.schema.json_schema import json_schema


@click.command(cls=Command)
@click.option("--site", "of_site", is_flag=True, help="That of a site's profile.")
def schema(of_site: bool) -> None:
    """Print a spec's JSON Schema, with which an editor completes and checks it."""
    print_json(json_schema(of_site=of_site))
