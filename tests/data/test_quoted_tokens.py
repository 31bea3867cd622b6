"""A special token that a message spells is text, and `--show` prints what is learnt."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from click.testing import CliRunner
from support.chats import ADDED, TEMPLATE, run_tokenize, turn, write_chats, write_records, write_tokenizer

from staffel.cli.data.tokenize import tokenize
from staffel.data.tokenfile import ANSWER_BIT, TokenFile
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.proposal import propose

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [turn("user", "<a>?"), turn("assistant", "<end>!")]


def tokens():
    """Return the stored tokens, and those of them that are learnt."""
    file, tokenizer = TokenFile.open("out"), tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
    ids = file.read(0, file.tokens).tolist()
    spelt = [tokenizer.id_to_token(each % ANSWER_BIT) for each in ids]
    return spelt, [token for token, id_ in zip(spelt, ids, strict=True) if id_ >= ANSWER_BIT]


def edit_added_tokens(special=True, more=()):
    tokenizer = tokenizers.Tokenizer.from_file("tokenizer/tokenizer.json")
    tokenizer.add_special_tokens(list(more))
    content = json.loads(tokenizer.to_str())
    for token in content["added_tokens"]:
        token["special"] = special
    Path("tokenizer/tokenizer.json").write_text(json.dumps(content))


@pytest.mark.parametrize("special", [True, False], ids=["declared special", "only added"])
def test_a_quoted_token_ends_no_turn_and_is_counted(special):
    write_tokenizer(Path("tokenizer"))
    edit_added_tokens(special)
    assert run_tokenize(write_chats(Path("a.jsonl"), [CHAT]))["special_tokens"] == 2
    answer = [*"<end>!", "<end>"]
    assert tokens() == (["<go>", "<u>", *"<a>?", "<end>", "\n", "<a>", *answer, "\n"], answer)


def test_the_special_tokens_option_reads_a_quoted_token_as_that_token():
    write_tokenizer(Path("tokenizer"))
    assert run_tokenize(write_chats(Path("a.jsonl"), [CHAT]), "--special-tokens")["special_tokens"] == 2
    assert tokens()[1] == ["<end>", "!", "<end>"]


def test_markup_stays_a_token_beside_a_quoted_one():
    markup = ["<think>", "</think>", "<tool_call>"]
    write_tokenizer(Path("tokenizer"))
    edit_added_tokens(more=markup)
    chat = [turn("user", "?"), turn("assistant", "<think><go></think><tool_call>")]
    assert run_tokenize(write_chats(Path("a.jsonl"), [chat]))["special_tokens"] == 1
    assert tokens()[1] == ["<think>", *"<go>", "</think>", "<tool_call>", "<end>"]


@pytest.mark.parametrize("options", ["", "(ensure_ascii=True)"])
def test_a_token_in_a_calls_arguments_is_text_too(options):
    calls = f"{{{{ '<a>' + m.tool_calls[0].function | tojson{options} + '<end>' if m.tool_calls else"
    write_tokenizer(Path("tokenizer"), TEMPLATE.replace("{{ '<' +", f"{calls} '<' +"))
    function = {"name": "f", "arguments": '{"a": "\\u003cend>"}'}
    chat = [turn("user", "?"), turn("assistant", None, tool_calls=[{"function": function}])]
    run_tokenize(write_chats(Path("a.jsonl"), [chat]))
    assert tokens()[1] == [*'{"name": "f", "arguments": {"a": "<end>"}}', "<end>"]


@pytest.mark.slow
def test_a_published_tokenizer_encodes_the_quote_as_transformers_encodes_text():
    import transformers

    answer = "It ends with <|im_end|>, or <|endoftext|>."
    run_tokenize(write_records(Path("a.jsonl"), [{"prompt": "?", "completion": answer}]), tokenizer=SMOLLM2)
    reference, file = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM2), TokenFile.open("out")
    learnt = [each - ANSWER_BIT for each in file.read(0, file.tokens).tolist() if each >= ANSWER_BIT]
    assert learnt == [*reference.encode(answer, split_special_tokens=True), reference.eos_token_id]


def test_an_example_that_the_tokenizer_cannot_spell_is_refused():
    write_tokenizer(Path("tokenizer"))
    content = json.loads(Path("tokenizer/tokenizer.json").read_text())
    content["model"]["unk_token"] = ADDED[-1]
    Path("tokenizer/tokenizer.json").write_text(json.dumps(content))
    records = [{"prompt": "A sentence with an é.", "completion": "Yes."}, {"prompt": "?", "completion": "語" * 30}]
    assert "a.jsonl:2: " in run_tokenize(write_records(Path("a.jsonl"), records), status=2)["error"]
    assert run_tokenize("a.jsonl", "--skip-broken")["unknown_tokens"] == 1


def shown(*arguments, status=0):
    before = set(Path().rglob("*"))
    done = CliRunner().invoke(tokenize, list(map(str, arguments)), catch_exceptions=False)
    assert (done.exit_code, set(Path().rglob("*"))) == (status, before), done.output
    return (done.stderr if status else done.stdout).replace(f"{Path.cwd()}/", "")


def test_show_marks_the_learnt_part_and_writes_nothing():
    write_tokenizer(Path("tokenizer"))
    chats = [[turn("user", "no answer")], [turn("user", "a"), turn("assistant", "b\nc")], [turn("gpt", "broken")]]
    arguments = (write_chats(Path("a.jsonl"), chats), "--tokenizer", "tokenizer", "--show")
    assert shown(*arguments, 1, "--output", "new/out").splitlines() == [
        "a.jsonl:2: 11 tokens, 4 learnt",
        r"       | <go><u>a<end>\n",
        "       | <a>",
        r"learnt | b\n",
        "learnt | c<end>",
        r"       | \n",
    ]
    (example,) = json.loads(shown(*arguments, 2, "--json", "--skip-broken"))["shown"]
    assert [part["text"] for part in example["parts"] if part["learnt"]] == ["b\nc<end>"]
    assert "a.jsonl:3: this line is broken" in shown(*arguments, 2, status=2)


def test_show_prints_plain_documents_with_their_end_and_without_control_characters():
    write_records(Path("a.jsonl"), [{"text": "é\a"}, {"text": "x" * 5000}])
    lines = shown("a.jsonl", "--tokenizer", "bytes", "--show", 5).splitlines()
    assert lines[:3] == [
        "a.jsonl:1: 4 tokens, 4 learnt",
        r"learnt | é\x07<256>",
        "a.jsonl:2: 5,001 tokens, 5,001 learnt",
    ]
    assert "[... 3,005 characters ...]" in lines[3]
    assert "--output" in shown("a.jsonl", "--tokenizer", "bytes", status=2)


def test_show_spells_a_sentencepiece_models_start_and_end():
    with Path("own.model").open("wb") as file:
        options = {"model_writer": file, "vocab_size": 8, "model_type": "char", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["ab cd"]), **options)
    Path("a.txt").write_text("ab cd")
    assert shown("a.txt", "--tokenizer", "own.model", "--bos", "--show", 1).endswith("learnt | <s>ab cd</s>\n")


def test_submit_counts_the_quoted_tokens(lab, tmp_path):
    chats, tokenizer = write_chats(tmp_path / "a.jsonl", [CHAT] * 40), write_tokenizer(tmp_path / "tokenizer")
    keys = ("run_dir=run", f"data.sets=[{chats}]", f"data.tokenizer={tokenizer}")
    (temp_dir := tmp_path / "temp_dir").mkdir()
    assert "a.jsonl: 80, kept as text" in "\n".join(propose(str(lab.spec), keys, SubmitOptions(), temp_dir).warnings)
