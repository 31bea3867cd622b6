"""Writes conversations, and a tokenizer with one id a character that fits the lab's model."""

import json
import random
import string
from pathlib import Path

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<' + m.role[0] + '>' + m.content + '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
ADDED = ["<go>", "<end>", "<s>", "<u>", "<a>", "<t>"]


def write_tokenizer(directory, template=TEMPLATE):
    """Write a tokenizer that puts a start token before each text, as Llama's does."""
    import tokenizers

    vocab = {token: id_ for id_, token in enumerate([*ADDED, *string.printable])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.add_special_tokens(ADDED)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<go> $A", special_tokens=[("<go>", 0)])
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"bos_token": "<go>", "eos_token": "<end>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return directory


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def conversations(count):
    """Return distinct conversations, each with one or two answers and at most 33 tokens."""
    rng = random.Random(0)

    def pair(question):
        return [turn("user", question), turn("assistant", "".join(rng.choices("abc", k=rng.randint(1, 7))))]

    return [pair(str(number)) + pair("?") * (number % 3 == 0) for number in range(count)]


def write_records(path, records):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in records))
    return path


def write_chats(path, chats):
    return write_records(path, [{"messages": chat} for chat in chats])


def write_table(path, records):
    """Write records as Parquet, with a column for each field that any of them has."""
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path)
    return path


def run_tokenize(*arguments, tokenizer="tokenizer", output="out", status=0):
    """Run `staffel tokenize` in this process, and return what it prints with --json."""
    from click.testing import CliRunner

    from staffel.cli.data.tokenize import tokenize

    common = ["--tokenizer", str(tokenizer), "--output", output, "--json", "--workers=1", "--overwrite"]
    done = CliRunner().invoke(tokenize, [*common, *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def decode_examples(prefix="out", tokenizer="tokenizer"):
    """Return a file of examples as text, with what is learnt between « and »."""
    import itertools

    import tokenizers

    from staffel.data.tokenfile import ANSWER_BIT, TokenFile

    file, decoder = TokenFile.open(prefix), tokenizers.Tokenizer.from_file(str(Path(tokenizer, "tokenizer.json")))
    runs = itertools.groupby(file.read(0, file.tokens).tolist(), lambda id_: id_ >= ANSWER_BIT)
    texts = ((is_learnt, decoder.decode([id_ % ANSWER_BIT for id_ in ids], False)) for is_learnt, ids in runs)
    return "".join(f"«{text}»" if is_learnt else text for is_learnt, text in texts)
