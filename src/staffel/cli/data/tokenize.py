"""The command `staffel tokenize`."""

import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from staffel.bundled.extras import install_extra
from staffel.cli.data.shared_options import note, output_prefix, resumable, slurm_options, work_options
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.data.chat.chat_encoder import with_chat_template
from staffel.data.model_files import expand_user
from staffel.data.provenance import Provenance, total_counts
from staffel.data.tokenize.inputs import find_inputs
from staffel.data.tokenize.pipeline import Reporter, TokenizeTask
from staffel.data.tokenize.preview import previews
from staffel.data.tokenize.records import EXAMPLE_UNIT, holds_examples
from staffel.data.tokenizer.encoding import Tokenizer, load_tokenizer
from staffel.data.tokenizer.files import BYTES
from staffel.errors import InputError
from staffel.submit.cpu_jobs.tokenizing import DEFAULT_JOBS, DEFAULT_SHARDS, tokenize_and_shuffle, tokenize_corpus
from staffel.supervise.diagnosis.verdict import short_list
from staffel.system.walk import Walk


class _TokenizeCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let `--bos` stand alone, so that an option or a FILE after it is not taken for its token."""
        words = list(args)
        for index, following in enumerate([*args[1:], "-"][: len(args)]):
            if args[index] == "--bos" and (following.startswith("-") or _names_files(following)):
                words[index] = "--bos="
        return super().parse_args(ctx, words)


def _names_files(word: str) -> bool:
    path = expand_user(word)
    try:
        return path.exists() or bool(Walk(word).matches(str(path)))
    except InputError:
        return True  # The pattern exceeds a bound, and is refused when the command looks for its files.


@click.command(cls=_TokenizeCommand)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--tokenizer", "name", required=True, help=f"A Hugging Face name or path, a .model file, or `{BYTES}`.")
@click.option("--output", metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")
@click.option("--show", type=click.IntRange(1), metavar="N", help="Only print N records, with the learnt part marked.")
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
    "--shards", type=click.IntRange(1, 99_999), help=f"With --slurm. Unset: one a file, up to {DEFAULT_SHARDS}."
)
@click.option("--jobs", type=click.IntRange(1), help=f"With --slurm: the array's size. Unset: up to {DEFAULT_JOBS}.")
@slurm_options
@json_option
def tokenize(
    files: tuple[str, ...], name: str, output: str | None, field: str | None, unit: str, as_json: bool, **options: Any
) -> None:
    """Turn JSON Lines, Parquet or text into Megatron token files. FILE may be a glob or a directory.

    Chats are instruction data: `messages`, ShareGPT, Alpaca, or `prompt` and `completion`. JSON arrays and CSV are
    read too.
    """
    work = work_options(options)
    if options["seed"] is not None and not options["shuffle"]:
        raise InputError("--seed needs --shuffle.")
    if output is None and not options["show"]:
        raise InputError("Name the token files with --output PREFIX, or look at the first records with --show N.")
    is_directory = options["slurm"] and not options["shuffle"]
    prefix = "" if output is None or options["show"] else output_prefix(output, is_directory=is_directory)
    inputs = _input_files(files)
    install_extra("data")
    are_examples = not field and holds_examples(Path(inputs[0]))
    tokenizer = (_chat_tokenizer if are_examples else _text_tokenizer)(name, options)
    task = TokenizeTask(inputs, prefix, field, EXAMPLE_UNIT if are_examples else unit)
    if options["show"]:
        _print_previews(task, tokenizer, options["show"], as_json, skip_broken=work.skip_broken)
        return
    with resumable(on_slurm=options["slurm"]):
        if options["shuffle"]:
            records = [tokenize_and_shuffle(task, tokenizer, options["seed"] or 0, work)]
        else:
            records = tokenize_corpus(task, tokenizer, work)
    _print_summary(prefix, records, as_json, are_examples=are_examples)


def _text_tokenizer(name: str, options: dict[str, Any]) -> Tokenizer:
    if options["bos"] is not None and options["no_bos"]:
        raise InputError("--bos and --no-bos contradict each other. Leave out one.")
    if options["chat_template"]:
        raise InputError("--chat-template needs instruction data, such as records with `messages`, and no --field.")
    bos = False if options["no_bos"] else True if options["bos"] == "" else options["bos"]
    return load_tokenizer(name, options["eod"], bos=bos, reads_special_tokens=options["special_tokens"])


def _chat_tokenizer(name: str, options: dict[str, Any]) -> Tokenizer:
    if options["bos"] is not None or options["no_bos"]:
        option = "--no-bos" if options["no_bos"] else "--bos"
        raise InputError(f"In instruction data, the chat template places the start token. Leave out {option}.")
    tokenizer = load_tokenizer(name, options["eod"], reads_special_tokens=options["special_tokens"])
    note("This is instruction data, so it goes through the chat template. --field takes one text.")
    return with_chat_template(tokenizer, options["chat_template"], "--chat-template")


def _input_files(patterns: Sequence[str]) -> list[str]:
    inputs, left_out = find_inputs(patterns)
    if left_out:
        note(f"Left out for their names, unless you list them: {short_list(left_out)}")
    return [str(path.absolute()) for path in inputs]


def _print_previews(task: TokenizeTask, tokenizer: Tokenizer, count: int, as_json: bool, *, skip_broken: bool) -> None:
    reporter, shown = Reporter(note=note), []
    for preview in itertools.islice(previews(task, tokenizer, reporter, skip_broken=skip_broken), count):
        say("\n".join(preview.lines()))
        shown.append(dataclasses.asdict(preview))
    if not shown:
        raise InputError("There is nothing to show: no record has a text, or an answer to learn.")
    if as_json:
        print_json({"shown": shown})


def _as_yaml(text: str) -> str:
    return text if re.fullmatch(r"[\w./ -]+", text) else json.dumps(text, ensure_ascii=False)


def _print_summary(prefix: str, records: Sequence[Provenance], as_json: bool, *, are_examples: bool) -> None:
    counts = total_counts(records)
    identity, shard_count = records[0].tokenizer, records[0].shards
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
