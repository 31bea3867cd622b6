"""The `staffel generate` command."""

import sys
from typing import Any

import click

from staffel.cli.display.output import Command, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.convert.average import AVERAGE_HELP
from staffel.experiments import generation
from staffel.run import registry
from staffel.submit.proposal import Listener


@click.command(cls=Command)
@click.argument("name", metavar="RUN")
@click.argument("prompt")
@click.option("--step", type=click.IntRange(0), help="Which checkpoint. Unset: the newest.")
@click.option("--average", metavar="STEPS", help=AVERAGE_HELP)
@click.option(
    "--max-tokens", type=click.IntRange(1), default=generation.MAX_TOKENS, show_default=True, help="Most new tokens."
)
@click.option("--temperature", type=float, default=0.0, help="Sample at this temperature. Unset: greedy.")
@click.option("--seed", type=int, help="The seed for sampling. Unset: a random one.")
@click.option("--chat/--no-chat", default=None, help="Send PROMPT through the chat template. Unset: as the run's data.")
@click.option("--tokenizer", help="Where the run's tokenizer is, if it has moved or was never named.")
@json_option
def generate(name: str, prompt: str, as_json: bool, **flags: Any) -> None:
    """Continue a prompt from a checkpoint, on this machine's CPUs. The PROMPT `-` reads standard input."""
    run, options = registry.find_run(name), generation.GenerateOptions(**flags)
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if sys.stdin else ""
    result = generation.generate(run, prompt, options, Listener(say, warn, byte_progress))
    if as_json:
        print_json({"run_dir": str(run.path), **result})
    else:
        say(result["text"])
