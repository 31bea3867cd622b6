"""The command `staffel shuffle`."""

from typing import Any

import click

from staffel.cli.data.shared_options import output_prefix, resumable, slurm_options, work_options
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.submit.cpu_jobs.shuffling import shuffle_files


@click.command(cls=Command)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--output", required=True, metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Decides the order.")
@click.option("--overwrite", is_flag=True, help="Replace token files that were made from something else.")
@click.option("--slurm", is_flag=True, help="Run as a CPU job, and wait for it.")
@slurm_options
@json_option
def shuffle(sources: tuple[str, ...], output: str, seed: int, as_json: bool, **options: Any) -> None:
    """Put the documents of token files into a random order. SOURCE is a prefix, a directory or a glob."""
    work, prefix = work_options(options), output_prefix(output)
    with resumable(on_slurm=options["slurm"]):
        file = shuffle_files(sources, prefix, seed, work)
    say(f"{file.sequences:,} documents, {file.tokens:,} tokens: {prefix}.bin")
    if as_json:
        print_json({"documents": file.sequences, "tokens": file.tokens, "output": prefix, "seed": seed})
