"""Bits per byte, against the bytes of the text as the tokenizers' own libraries locate their tokens in it."""

import io
import json
import math

import pytest
from support.chats import conversations, write_chats, write_tokenizer
from support.synthetic_run import command
from support.texts import sections, write_jsonl
from support.validated_run import ValidatedRun

import staffel
from staffel.data.corpus.datasets import stored_datasets
from staffel.data.corpus.validation_samples import ValidationSamples

pytestmark = pytest.mark.slow
KINDS = ("bytes", "byte-level", "sentencepiece", "metaspace")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, manuals):
    """Return a directory with the token files KIND-train and KIND-test, and the test's texts."""
    import sentencepiece
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    root = tmp_path_factory.mktemp("tokenizers")
    texts = [text.strip()[:400].strip() for manual in manuals for text in sections(manual)[20:44]]
    train, test = texts[::2], texts[1::2]
    options = {"vocab_size": 1200, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    for name, normalisation in (("sentencepiece", "identity"), ("normalising", "nmt_nfkc")):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(train),
            model_writer=(model := io.BytesIO()),
            normalization_rule_name=normalisation,
            remove_extra_whitespaces=name == "normalising",
            character_coverage=0.98,
            **options,
        )
        (root / name).write_bytes(model.getvalue())
    for name, splitter, decoder, alphabet in (
        ("byte-level", pre_tokenizers.ByteLevel(False), decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()),
        ("metaspace", pre_tokenizers.Metaspace(), decoders.Metaspace(), list(set("".join(texts)))),
    ):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoder
        size = len(alphabet) + 300
        trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, special_tokens=["<end>"])
        tokenizer.train_from_iterator(train, trainer)
        tokenizer.save(str(root / name))
    for kind in (*KINDS, "normalising"):
        ending = ["--eod", "<end>"] if kind in ("byte-level", "metaspace") else []
        for part, documents in (("train", train), ("test", test)):
            source, tokenizer = write_jsonl(root / f"{part}.jsonl", documents), kind if kind == "bytes" else root / kind
            command("tokenize", source, "--tokenizer", tokenizer, "--output", root / f"{kind}-{part}", *ending)
    return root, test


def bytes_of_each_token(root, kind, text):
    """Return how many of a document's bytes each of its tokens covers, by the library's offsets. The end has none."""
    import sentencepiece
    from tokenizers import Tokenizer

    if kind == "bytes":
        return [*[1] * len(text.encode()), 0]
    if kind == "byte-level":
        # Offsets count whole letters, and a token may hold a part of one. Each character of its name is one byte.
        sizes = list(map(len, Tokenizer.from_file(str(root / kind)).encode(text).tokens))
    elif kind == "metaspace":
        encoding = Tokenizer.from_file(str(root / kind)).encode(text)
        ends = [len(text[:end].encode()) for _, end in encoding.offsets]
        ends[0] *= encoding.tokens[0] != "\u2581"
        sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    else:
        model = sentencepiece.SentencePieceProcessor(model_file=str(root / kind))
        ids = model.encode(text)
        # Decoding shows each byte of an unfinished letter as one U+FFFD.
        ends = [len(model.decode(ids[: end + 1]).replace("\ufffd", "?").encode()) for end in range(len(ids))]
        sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    assert sum(sizes) == len(text.encode())
    return [*sizes, 0]


@pytest.fixture
def new(lab, corpus, tmp_path):
    def make(kind, *overrides, test="test"):
        data = [f"data.root={corpus[0]}", f"data.sets=[{{name: web, path: {kind}-train}}]", "model.vocab=2048"]
        held_out = [f"validation.sets=[{{name: test, path: {kind}-{test}}}]", "validation.split=0"] if test else []
        return ValidatedRun(lab, tmp_path / "runs" / kind, *data, *held_out, *overrides)

    return make


@pytest.mark.parametrize("counts_ends", [True, False])
def test_the_bytes_are_those_of_the_very_tokens_that_were_validated(new, corpus, counts_ends):
    root, texts = corpus
    keys = (f"train.eod_loss={counts_ends}", "validation.samples=30")
    runs = {kind: new(kind, *keys).finish({10: {"test": 2.0}}) for kind in KINDS}
    comparison = staffel.Run.compare("runs")
    assert (comparison.unit, comparison.winner) == ("bits per byte", None)
    assert "different passages" in comparison.notes[0]
    for run in comparison.runs:
        documents = [bytes_of_each_token(root, run.name, text) for text in texts]
        tokens = [(size, counts_ends or place > 0) for sizes in documents for place, size in enumerate(sizes)]
        samples = ValidationSamples(runs[run.name].spec, stored_datasets(runs[run.name].submission)[1])
        starts = [32 * samples.window(sample) + 1 for sample in range(30)]
        sizes = [size for start in starts for size, counts in tokens[start : start + 32] if counts]
        assert run.result.bits_per_byte == pytest.approx(2.0 * len(sizes) / sum(sizes) / math.log(2), rel=1e-12)


def test_the_lower_loss_a_token_loses_if_it_takes_more_bits_for_the_same_text(new):
    for kind, loss in (("bytes", 2.0), ("byte-level", 2.3), ("sentencepiece", 4.0)):
        new(kind, "validation.samples=10000").finish({10: {"test": loss}})
    assert staffel.Run.compare("runs").winner.name == "byte-level"
    assert "Bits/byte" in command("compare", "runs")
    new("normalising", "validation.samples=10000").finish({10: {"test": 9.0}})
    comparison = staffel.Run.compare("runs")
    assert comparison.winner is None
    assert "The texts of test differ" in comparison.notes[0]


def test_the_report_draws_bits_per_byte_and_no_loss_a_token(new, tmp_path):
    for kind, loss in (("bytes", 2.0), ("byte-level", 2.3)):
        new(kind, "validation.samples=10000").finish({10: {"test": loss}})
    bits = {run.name: run.result.bits_per_byte for run in staffel.Run.compare("runs").runs}
    command("report", "runs")
    text, figures = (tmp_path / "report.html").read_text().split('type="application/json">')
    chart = json.loads(figures.split("</script>")[0])["curves"][1]
    assert (chart["title"], chart["sets"]) == ("Validation loss, bits per byte", [])
    assert {trace["name"]: trace["y"][-1] for trace in chart["data"]} == pytest.approx(bits, rel=1e-4)
    assert text.index(f">{bits['byte-level']:.4f}<") < text.index(f">{bits['bytes']:.4f}<")


def test_other_text_and_an_unknown_tokenizer_are_named(new):
    new("bytes", test=None).finish({10: 2.0})
    new("byte-level").finish({10: {"test": 2.0}})
    assert "no validation text is known to be the same" in command("compare", "runs", status=2)
    held_out = new("sentencepiece", test=None).finish({10: 2.0})
    assert "different passages of the same corpus" in command("compare", "runs")
    record = held_out.submission.path / "tokenizer.json"
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"name": "/gone/tokenizer.model", "fingerprint": "0"})
    )
    assert "bits per byte are unknown: There is no tokenizer at /gone" in command("compare", "runs", status=2)


def test_of_chats_only_the_answers_count(lab, tmp_path):
    from tokenizers import Tokenizer

    chats = conversations(40)
    data = [f"data.sets=[{write_chats(tmp_path / 'train.jsonl', chats[:20])}]", "validation.split=0"]
    data += [f"validation.sets=[{write_chats(tmp_path / 'test.jsonl', chats[20:])}]"]
    for name, added in (("letters", []), ("pairs", ["ab"])):
        definition = str(write_tokenizer(tmp_path / name) / "tokenizer.json")
        tokenizer = Tokenizer.from_file(definition)
        tokenizer.add_tokens(added)
        tokenizer.save(definition)
        run = ValidatedRun(lab, tmp_path / "runs" / name, *data, f"data.tokenizer={tmp_path / name}")
        run.finish({10: {run.spec.validation.sets[0].name: math.log(2)}})
    # Each answer is learnt with its end token.
    answers = [turn["content"] for chat in chats[20:] for turn in chat if turn["role"] == "assistant"]
    size, pairs = sum(map(len, answers)), sum(answer.count("ab") for answer in answers)
    expected = {"letters": (size + len(answers)) / size, "pairs": (size - pairs + len(answers)) / size}
    comparison = staffel.Run.compare("runs")
    assert {run.name: run.result.bits_per_byte for run in comparison.runs} == pytest.approx(expected)
    assert comparison.winner.name == "pairs"
