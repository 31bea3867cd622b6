"""`staffel shuffle`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from staffel.bundled.extras import install_extra
from staffel.cli.data import cpu_jobs
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.cli.display.progress_bar import byte_progress
from staffel.data.model_files import expanded
from staffel.data.shuffle.shuffler import Shuffle, result
from staffel.data.tokenfile import TokenFile, find_prefixes
from staffel.errors import InputError
from staffel.storage.token_header import SUFFIXES
from staffel.submit.cpu_jobs.shuffle_job import shuffle_on_slurm


@click.command(cls=Command)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--output", required=True, metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Decides the order.")
@click.option("--overwrite", is_flag=True, help="Replace token files that were made from something else.")
@click.option("--slurm", is_flag=True, help="Run as a CPU job, and wait for it.")
@cpu_jobs.slurm_options
@json_option
def shuffle(sources: tuple[str, ...], output: str, seed: int, as_json: bool, **options: Any) -> None:
    """Put the documents of token files into a random order. SOURCE is a prefix, a directory or a glob."""
    cpu_jobs.check_slurm_options(options)
    prefix = cpu_jobs.output_prefix(output)
    order = Shuffle.of(_prefixes(sources, prefix), prefix, seed)
    with cpu_jobs.resumable(on_slurm=options["slurm"]):
        if file := result(prefix, order.recipe, overwrite=options["overwrite"]):
            cpu_jobs.note("It is done already.")
        else:
            file = carry_out(order, options)
    say(f"{file.sequences:,} documents, {file.tokens:,} tokens: {prefix}.bin")
    if as_json:
        print_json({"documents": file.sequences, "tokens": file.tokens, "output": prefix, "seed": seed})


def carry_out(order: Shuffle, options: Mapping[str, Any]) -> TokenFile:
    order.check()
    install_extra("data")
    if options["slurm"]:
        return shuffle_on_slurm(order, cpu_jobs.site_of(options), cpu_jobs.note)
    with byte_progress("shuffling") as report:
        return order.run(report)


def _prefixes(sources: Sequence[str], output: str) -> list[str]:
    """Return each token file once."""
    found: dict[str, str] = {}
    for source in sources:
        if not source:
            raise InputError("A source's name is empty. Is a variable unset?")
        try:
            prefixes = find_prefixes(source, str(Path.cwd()))
        except FileNotFoundError as missing:
            raise InputError(f"There are no .bin and .idx files at {missing.filename}.") from None
        _check_apart(source, prefixes, output)
        found |= {os.path.realpath(f"{prefix}.bin"): prefix for prefix in prefixes}
    return list(found.values())


def _check_apart(source: str, prefixes: Sequence[str], output: str) -> None:
    """Otherwise the output would replace a source, or a run with this path would read every document twice."""
    pattern, real_output = os.path.realpath(expanded(source)), Path(os.path.realpath(output))
    halves = [os.path.realpath(output + suffix) for suffix in SUFFIXES]
    is_source = any(os.path.realpath(prefix + suffix) in halves for prefix in prefixes for suffix in SUFFIXES)
    names_one_file = Path(f"{pattern}.idx").exists()
    names = [real_output, *map(Path, halves), *real_output.parents]
    if is_source or (not names_one_file and any(name.match(pattern) or name == Path(pattern) for name in names)):
        raise InputError(f"{output} would be among the files that {source} names. Choose an --output outside it.")
