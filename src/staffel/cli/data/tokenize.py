"""`staffel tokenize`."""

import dataclasses
import glob
import itertools
import json
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from staffel.bundled.extras import install_extra
from staffel.cli.data import cpu_jobs
from staffel.cli.data.shuffle import carry_out
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.cli.display.progress_bar import byte_progress
from staffel.data.chat.chat_encoder import for_examples
from staffel.data.model_files import expanded
from staffel.data.provenance import SUFFIX, Provenance
from staffel.data.shuffle import shuffler
from staffel.data.tokenfile import find_prefixes
from staffel.data.tokenize import pipeline as tokenizing
from staffel.data.tokenize import shards
from staffel.data.tokenize.inputs import find_inputs
from staffel.data.tokenize.pipeline import Order, Watcher
from staffel.data.tokenize.preview import previews
from staffel.data.tokenize.records import EXAMPLE, holds_examples
from staffel.data.tokenizer.encoding import Tokenizer, load_tokenizer
from staffel.data.tokenizer.files import BYTES
from staffel.errors import InputError
from staffel.submit.cpu_jobs.tokenize_array import Array
from staffel.supervise.diagnosis.verdict import named

_MOST_SHARDS, _MOST_JOBS = 1000, 16
_COUNTS = ("documents", "tokens", "skipped", "empty", "special_tokens", "unknown_tokens")


class _TokenizeCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--bos` may stand alone, and then the option or FILE after it is not its token."""
        words = list(args)
        for place, following in enumerate([*args[1:], "-"][: len(args)]):
            if args[place] == "--bos" and (following.startswith("-") or _names_files(following)):
                words[place] = "--bos="
        return super().parse_args(ctx, words)


def _names_files(pattern: str) -> bool:
    return expanded(pattern).exists() or any(glob.iglob(str(expanded(pattern)), recursive=True))  # noqa: PTH207


@click.command(cls=_TokenizeCommand)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--tokenizer", "name", required=True, help=f"A Hugging Face name or path, a .model file, or `{BYTES}`.")
@click.option("--output", metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")
@click.option(
    "--show",
    type=click.IntRange(1),
    metavar="N",
    help="Print N records with the learnt part marked, and write nothing.",
)
@click.option("--field", help="The field or column that holds the text. Unset: `text`, or the obvious one.")
@click.option(
    "--document",
    "unit",
    type=click.Choice(["file", "paragraph", "line"]),
    default="file",
    show_default=True,
    help="What a document is in plain text.",
)
@click.option("--eod", metavar="TOKEN_OR_ID", help="Ends each document. Unset: the tokenizer's end token.")
@click.option(
    "--bos",
    metavar="[TOKEN_OR_ID]",
    help="Starts each document. Alone: the tokenizer's start token. Unset: that token, if the tokenizer adds it.",
)
@click.option("--no-bos", is_flag=True, help="Start documents with no token.")
@click.option("--special-tokens", is_flag=True, help="Read a special token's spelling in a text as that token.")
@click.option("--chat-template", metavar="FILE", help="A Jinja template for instruction data. Unset: the tokenizer's.")
@click.option("--shuffle", is_flag=True, help="Put the documents into a random order, in one token file.")
@click.option("--seed", type=click.IntRange(0), help="With --shuffle: decides the order. Unset: 0.")
@click.option("--skip-broken", is_flag=True, help="Report broken records and go on.")
@click.option("--overwrite", is_flag=True, help="Replace token files that were made from something else.")
@click.option("--workers", type=click.IntRange(1, 4096), help="Cores to use. Unset: all, or with --slurm the site's.")
@click.option("--slurm", is_flag=True, help="Run as a job array, which writes shards into the directory PREFIX.")
@click.option(
    "--shards", type=click.IntRange(1, 99_999), help=f"With --slurm. Unset: one a file, up to {_MOST_SHARDS}."
)
@click.option("--jobs", type=click.IntRange(1), help=f"With --slurm: the array's size. Unset: up to {_MOST_JOBS}.")
@cpu_jobs.slurm_options
@json_option
def tokenize(
    files: tuple[str, ...], name: str, output: str | None, field: str | None, unit: str, as_json: bool, **options: Any
) -> None:
    """Turn JSON Lines, Parquet or text into Megatron token files. FILE may be a glob or a directory.

    Chats are instruction data: `messages`, ShareGPT, Alpaca, or `prompt` and `completion`. JSON arrays and CSV are
    read too.
    """
    cpu_jobs.check_slurm_options(options, "shards", "jobs")
    if options["seed"] is not None and not options["shuffle"]:
        raise InputError("--seed needs --shuffle.")
    if output is None and not options["show"]:
        raise InputError("Name the token files with --output PREFIX, or look at the first records with --show N.")
    is_directory = options["slurm"] and not options["shuffle"]
    prefix = "" if output is None or options["show"] else cpu_jobs.output_prefix(output, is_directory=is_directory)
    order = Order(_inputs(files), prefix, field, unit)
    install_extra("data")
    are_examples = not field and holds_examples(Path(order.inputs[0]))
    bos = _start_token(options["bos"], is_unwanted=options["no_bos"], are_examples=are_examples)
    tokenizer = load_tokenizer(name, options["eod"], bos=bos, reads_special_tokens=options["special_tokens"])
    if are_examples:
        click.echo("This is instruction data, so it goes through the chat template. --field takes one text.", err=True)
        order = dataclasses.replace(order, unit=EXAMPLE)
        tokenizer = for_examples(tokenizer, options["chat_template"], "--chat-template")
    elif options["chat_template"]:
        raise InputError("--chat-template needs instruction data, such as records with `messages`, and no --field.")
    if options["show"]:
        _preview(order, tokenizer, options["show"], as_json, skip_broken=options["skip_broken"])
        return
    with cpu_jobs.resumable(on_slurm=options["slurm"]):
        results = (_tokenize_and_shuffle if options["shuffle"] else _tokenize)(order, tokenizer, options)
    _show(order.prefix, results, as_json, are_examples=order.unit == EXAMPLE)


def _start_token(named: str | None, *, is_unwanted: bool, are_examples: bool) -> str | bool | None:
    """Return `load_tokenizer`'s `bos` for the options --bos and --no-bos."""
    if are_examples and (named is not None or is_unwanted):
        option = "--no-bos" if is_unwanted else "--bos"
        raise InputError(f"In instruction data, the chat template places the start token. Leave out {option}.")
    if named is not None and is_unwanted:
        raise InputError("--bos and --no-bos contradict each other. Leave out one.")
    if are_examples or is_unwanted:
        return False
    return True if named == "" else named


def _inputs(patterns: Sequence[str]) -> list[str]:
    inputs, left_out = find_inputs(patterns)
    if left_out:
        click.echo(f"Left out for their names, unless you list them: {named(left_out)}", err=True)
    return [str(path.absolute()) for path in inputs]


def _preview(order: Order, tokenizer: Tokenizer, count: int, as_json: bool, *, skip_broken: bool) -> None:
    watcher, shown = Watcher(note=cpu_jobs.note), []
    for preview in itertools.islice(previews(order, tokenizer, watcher, skip_broken=skip_broken), count):
        say("\n".join(preview.lines()))
        shown.append(dataclasses.asdict(preview))
    if not shown:
        raise InputError("There is nothing to show: no record has a text, or an answer to learn.")
    if as_json:
        print_json({"shown": shown})


def _tokenize(order: Order, tokenizer: Tokenizer, options: dict[str, Any]) -> list[Provenance]:
    with byte_progress("tokenising") as report:
        return (_on_slurm if options["slurm"] else _here)(order, tokenizer, Watcher(report, cpu_jobs.note), options)


def _tokenize_and_shuffle(order: Order, tokenizer: Tokenizer, options: dict[str, Any]) -> list[Provenance]:
    """The token files in the inputs' order lie in a hidden directory until they are shuffled."""
    seed, output = options["seed"] or 0, Path(order.prefix)
    recipe, hidden = (
        shuffler.recipe_of(seed, order.recipes(tokenizer)[-1]),
        output.with_name(f".{output.name}.unshuffled"),
    )
    if file := shuffler.result(order.prefix, recipe, overwrite=options["overwrite"]):
        cpu_jobs.note("It is done already.")
    else:
        unshuffled = dataclasses.replace(order, prefix=str(hidden / ("shards" if options["slurm"] else "tokens")))
        _tokenize(unshuffled, tokenizer, options | {"overwrite": True})
        sources = find_prefixes(Path(unshuffled.prefix).name, str(hidden))
        file = carry_out(shuffler.Shuffle(sources, order.prefix, seed, recipe), options)
    shutil.rmtree(hidden, ignore_errors=True)
    if not (record := Provenance.read(order.prefix, file.fingerprint)):
        raise InputError(f"{order.prefix}{SUFFIX} is lost. Delete {order.prefix}.idx, and run this again.")
    return [record]


def _here(order: Order, tokenizer: Tokenizer, watcher: Watcher, options: dict[str, Any]) -> list[Provenance]:
    if result := order.result(tokenizer, overwrite=options["overwrite"]):
        watcher.note("It is done already.")
        return [result]
    workers = options["workers"] or tokenizing.usable_cores()
    return [tokenizing.tokenize(order, tokenizer, workers, watcher, skip_broken=options["skip_broken"])]


def _on_slurm(order: Order, tokenizer: Tokenizer, watcher: Watcher, options: dict[str, Any]) -> list[Provenance]:
    spec = cpu_jobs.site_of(options)
    array = Array(shards.cut(order, options["shards"] or _MOST_SHARDS), tokenizer, watcher)
    if job_id := array.live_job():
        watcher.note(f"Job {job_id} is still at work on these shards.")
    elif not array.queue(
        spec, options["jobs"] or _MOST_JOBS, overwrite=options["overwrite"], skip_broken=options["skip_broken"]
    ):
        watcher.note("It is done already.")
    array.wait()
    return array.results()


def _as_yaml(text: str) -> str:
    return text if re.fullmatch(r"[\w./ -]+", text) else json.dumps(text, ensure_ascii=False)


def _show(prefix: str, results: Sequence[Provenance], as_json: bool, *, are_examples: bool) -> None:
    counts = {name: sum(getattr(each, name) for each in results) for name in _COUNTS}
    identity, shard_count = results[0].tokenizer, results[0].shards
    where = f"{shard_count} shards in {prefix}" if shard_count else f"{prefix}.bin"
    units, empty = ("examples", "examples with no answer") if are_examples else ("documents", "empty documents")
    say(f"{counts['documents']:,} {units}, {counts['tokens']:,} tokens: {where}")
    if counts["skipped"] or counts["empty"]:
        say(f"Left out: {counts['skipped']:,} broken records, and {counts['empty']:,} {empty}.")
    if identity.bos is not None:
        say(f"Each document starts with id {identity.bos}, and ends with id {identity.eod}.")
    if counts["special_tokens"]:
        kept = "kept as text. If the corpus means them as tokens, add --special-tokens"
        reading = "read as those tokens" if identity.reads_special_tokens else kept
        say(f"Spellings of special tokens in the {units}: {counts['special_tokens']:,}, {reading}.")
    if counts["unknown_tokens"]:
        say(f"Unknown tokens, for text that the tokenizer cannot spell: {counts['unknown_tokens']:,}.")
    name, path = _as_yaml(identity.name), _as_yaml(prefix)
    keys = [f"model.vocab={identity.vocab}", f"data.tokenizer={name}", f"data.sets=[{path}]"]
    say(f"To train on it, add to `submit SPEC`: {shlex.join(keys)}")
    if as_json:
        print_json(counts | {"output": prefix, "shards": shard_count, "tokenizer": dataclasses.asdict(identity)})
