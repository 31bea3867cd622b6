"""The weights, the token files and the export agree on the tokenizer, on the start token and on where to stop."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from click.testing import CliRunner
from support.chats import turn, write_chats
from support.texts import write_jsonl
from tokenizers import decoders, models, pre_tokenizers, processors

from staffel.cli.data.tokenize import tokenize
from staffel.cli.run.export import export
from staffel.data.tokenfile import write_token_file
from staffel.errors import InputError
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.proposal import propose

pytestmark = pytest.mark.slow
END, TURN, TURN_END, BEGIN = range(256, 260)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPEC = """
site: local
model: {seq: 64}
train: {steps: 1, global_batch: 2, precision: fp32}
validation: {every_steps: 0}
"""
NEW = ("model.layers=1", "model.hidden=32", "model.heads=2", "model.vocab=272")


def write_tokenizer(place, *, adds_bos=True, order=1, further=(), template=CHATML, **settings):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())[::order]
    made = tokenizers.Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin|>", *further])
    if adds_bos:
        made.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", BEGIN)])
    Path(place).mkdir(exist_ok=True)
    made.save(f"{place}/tokenizer.json")
    roles = {"eos_token": "<|endoftext|>", "bos_token": "<|begin|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    Path(place, "tokenizer_config.json").write_text(json.dumps(roles | {"chat_template": template} | settings))


def write_model(stop_ids=END, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(**shape, vocab_size=272, bos_token_id=BEGIN, eos_token_id=stop_ids)
    LlamaForCausalLM(config).save_pretrained("model")
    write_tokenizer("model", **options)


def invoke(command, *words):
    done = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output


def corpus(prefix, *options, tokenizer="model"):
    texts = write_jsonl(f"{prefix}.jsonl", [f"{number} {prefix} " * 9 for number in range(20)])
    invoke(tokenize, texts, f"--tokenizer={tokenizer}", f"--output={prefix}", "--workers=1", *options)
    return f"data.sets=[{prefix}]"


def chats():
    write_chats(Path("chats.jsonl"), [[turn("user", f"{n}?"), turn("assistant", f"It is {n}.")] for n in range(12)])
    return "data.sets=[chats.jsonl]"


def proposal(*overrides, target="spec.yaml", **consent):
    Path("temp_dir").mkdir(exist_ok=True)
    return propose(str(target), overrides, SubmitOptions(**consent), Path("temp_dir"))


def exported(run, *options):
    """Return what the export's tokenizer puts before a text, and the export's stop ids."""
    from transformers import AutoTokenizer

    invoke(export, run.path, "export", "--overwrite", *options)
    stop_ids = json.loads(Path("export/generation_config.json").read_text())["eos_token_id"]
    if Path("export/config.json").exists():
        assert json.loads(Path("export/config.json").read_text())["eos_token_id"] == stop_ids
    return AutoTokenizer.from_pretrained("export")("a").input_ids[:-1], stop_ids


def as_of_the_first_release(run):
    """Remove the keys that the first release did not store."""
    path = run.last_submission().path / "spec.json"
    spec = json.loads(path.read_text())
    spec["data"] = {key: each for key, each in spec["data"].items() if key not in ("learnt", "allow_bos_mismatch")}
    path.write_text(json.dumps(spec))


@pytest.fixture(autouse=True)
def _spec(_own_directories):
    Path("spec.yaml").write_text(SPEC)


@pytest.fixture
def train(lab):
    return lambda name, *keys: lab.supervise(lab.freeze("spec.yaml", f"run_dir={name}", *keys))


def test_imported_weights_get_their_start_token_unless_the_spec_says_otherwise(train):
    write_model()
    assert proposal("init_from=model", corpus("own")).spec.data.learnt.bos == BEGIN
    for first, sets in ((None, corpus("bare", "--no-bos")), (TURN, corpus("other", f"--bos={TURN}"))):
        with pytest.raises(InputError, match=f"start with {f'id {first}' if first else 'no'}.*--bos={BEGIN}"):
            proposal("init_from=model", sets)
    run = train("run", "init_from=model", "data.sets=[bare]", "data.allow_bos_mismatch=true")
    assert exported(run) == ([], END)
    as_of_the_first_release(run)
    assert not proposal(target=run.path).changes
    assert [change.key for change in proposal("job.retries=1", target=run.path).changes] == ["job.retries"]
    assert exported(run) == ([], END)
    with pytest.raises(InputError, match="no start token, and the documents of"):
        proposal("data.sets=[bare, own]", target=run.path, accept_changes=True)


def test_a_qwen_tokenizer_adds_the_start_token_that_only_the_training_had(train):
    write_model(adds_bos=False, tokenizer_class="Qwen2Tokenizer", add_bos_token=False)
    assert exported(train("run", "init_from=model", corpus("text", "--bos"))) == ([BEGIN], END)


def test_files_without_a_record_are_judged_by_their_documents(train):
    write_model()
    for prefix, start in (("with", [BEGIN]), ("without", []), ("alike", [7])):
        write_token_file(prefix, [[*start, *range(number, number + 40), END] for number in range(20)], 271)
    for prefix in ("without", "alike"):
        with pytest.raises(InputError, match="no start token"):
            proposal("init_from=model", f"data.sets=[{prefix}]")
    assert not proposal(*NEW, "data.tokenizer=model", "data.sets=[without, alike]").warnings
    with pytest.raises(InputError, match="allow_bos_mismatch"):
        proposal(*NEW, "data.tokenizer=model", "data.sets=[with, without]")
    assert exported(train("run", *NEW, "data.sets=[with]"), "--tokenizer=model") == ([BEGIN], END)


def test_sets_with_and_without_a_start_token_do_not_mix():
    write_tokenizer("model")
    corpus("with"), corpus("without", "--no-bos")
    for keys in (["data.sets=[with, without]"], ["data.sets=[with]", "validation.sets=[without]"]):
        with pytest.raises(InputError, match=f"again with --bos={BEGIN}"):
            proposal(*NEW, *keys)
        assert proposal(*NEW, *keys, "data.allow_bos_mismatch=true").spec.data.learnt.bos == BEGIN


def test_a_base_model_stops_at_the_learnt_end_of_a_turn_and_so_do_its_descendants(lab, train):
    write_model(adds_bos=False)
    run = train("run", "init_from=model", chats())
    assert exported(run) == ([], [END, TURN_END])
    as_of_the_first_release(run)
    assert exported(run) == ([], [END, TURN_END])
    child = train("child", "init_from=run", corpus("text"))
    shutil.rmtree(run.path)
    branch = lab.supervise(lab.freeze(child.path, "train.steps=2", "optim.schedule=constant", branch="branch"))
    Path("text.bin").unlink()
    assert exported(branch) == ([], [END, TURN_END])


def test_an_adapter_of_token_files_of_examples_starts_and_stops_as_they_do(train):
    generating = CHATML.replace(
        "{{ m.content }}<|im_end|>\n",
        "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content + '<|im_end|>\n' }}"
        "{% endgeneration %}{% endif %}",
    )
    write_model(template="{{ bos_token }}" + generating)
    chats()
    invoke(tokenize, "chats.jsonl", "--tokenizer=model", "--output=examples", "--workers=1")
    run = train("run", "init_from=model", "data.sets=[examples]", "lora.rank=2")
    for form in ("--adapter", "--merged"):
        assert exported(run, form) == ([BEGIN], [END, TURN_END])


def test_a_template_decides_the_start_and_one_without_an_end_token_is_pointed_out():
    write_model()
    assert proposal("init_from=model", chats()).spec.data.learnt.bos is None
    Path("plain.jinja").write_text(CHATML.replace("<|im_end|>", ""))
    made = proposal("init_from=model", chats(), "data.chat_template=plain.jinja")
    assert (made.spec.data.learnt.stop_ids, "end with no special token" in made.warnings[0]) == ([], True)


def test_a_fine_tune_of_a_fine_tune_keeps_the_published_stop_ids(train):
    write_model([END, TURN])
    train("run", "init_from=model", corpus("text"))
    assert exported(train("child", "init_from=run", "data.sets=[text]")) == ([BEGIN], [END, TURN])


def test_imported_weights_refuse_another_tokenizer_and_take_their_own_with_added_tokens():
    write_model(further=["<|reserved_0|>"])
    write_tokenizer("other", order=-1)
    write_tokenizer("longer", further=["<think>", "<tool>"])
    with pytest.raises(InputError, match=r"is not that of the weights.*id 0 is"):
        proposal("init_from=model", corpus("foreign", tokenizer="other"), "data.tokenizer=other")
    Path("foreign.staffel.json").unlink()
    with pytest.raises(InputError, match="is not that of the weights"):
        proposal("init_from=model", "data.sets=[foreign]", "data.tokenizer=other")
    assert (
        proposal("init_from=model", corpus("own", tokenizer="longer"), "data.tokenizer=longer").planner.tokenizer.vocab
        == 262
    )


def test_a_fine_tune_inherits_the_tokenizer_that_its_parents_files_record(train):
    write_tokenizer("model")
    write_tokenizer("other", order=-1)
    run = train("run", *NEW, corpus("text"))
    data = proposal("init_from=run", chats()).spec.data
    assert (data.tokenizer, data.eod) == (str(Path("model").resolve()), END)
    with pytest.raises(InputError, match="have learnt id 259"):
        proposal("init_from=run", corpus("bare", "--no-bos"))
    foreign = corpus("foreign", tokenizer="other")
    shutil.move("model", "moved")
    assert proposal("init_from=run", corpus("more", tokenizer="moved")).planner.tokenizer.name.endswith("moved")
    for keys in ([], ["data.tokenizer=other"], ["data.tokenizer=null"]):
        with pytest.raises(InputError, match="is not that of the weights of run"):
            proposal("init_from=run", foreign, *keys)
    # A run's frozen code may be the first release's, which fails on any further field.
    fields = ["name", "kind", "fingerprint", "vocab", "eod", "bos", "chat_template"]
    assert list(run.last_submission().read("tokenizer")) == fields


def test_a_branch_of_the_weights_alone_keeps_its_parents_length_and_data(lab):
    run = lab.reference()
    made = proposal("init_from.load=weights", target=run.path, branch="weights-alone")
    parent = run.last_submission().spec()
    assert (made.spec.train, made.spec.data.sets, made.planner.checkpoint) == (parent.train, parent.data.sets, None)
    assert made.spec.optim.lr == parent.optim.lr
