"""Files as people save them give the clean file's result, or a message that names the cause."""

import json
from pathlib import Path

import pytest
from support.specs import errors, load, write

from staffel.convert.megatron_lm.megatron_config import find_checkpoint
from staffel.convert.pretrained import PretrainedModel
from staffel.errors import InputError
from staffel.spec.findings import Findings
from staffel.spec.loading import layers, this_machine
from staffel.spec.loading.personal_settings import update_settings

SAVED = {
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tabs": lambda text: text.replace(": ", ":\t").replace("\n", "\t\n").encode(),
}
LLAMA = {
    "model_type": "llama",
    **{"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 9},
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_spec_profile_and_settings_read_the_same_however_they_are_saved(save):
    write("größe 語/centre.yaml", save("node: {cores: 8}\nsource: Jülich\n"))
    write("größe 語/base.yaml", save("extends: tiny\nsite: centre\nname: größe 語\n"))
    write(layers.settings_path(), save("# mine\ncentre:\n  job: {account: 007}\n"))
    update_settings("centre", {"job.qos": "long"})
    spec = load(save("extends: größe 語/base\n"))
    assert (spec.name, spec.site.source, spec.job.account, spec.job.qos) == ("größe 語", "Jülich", "007", "long")
    assert layers.settings_path().read_text().startswith("# mine")


def test_a_profile_is_found_beside_a_spec_whose_path_has_a_dollar_sign():
    write("$a\\b/$c.yaml", "node: {cores: 8}")
    write("$a\\b/d.yaml", "extends: $c")
    write("$a\\b/base.yaml", "extends: tiny\nsite: d")
    assert load(extends="extends: $a\\b/base").site.node.cores == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n\tseq: 8", "3: not valid YAML: it holds a tab"),
        ("name:\xa0a\nmodel: {}", "Line 2 holds U+00A0 (no-break space)"),
        ("model:\n\xa0\xa0seq: 8", "U+00A0"),
        ("job:\n  account: abc\xa0# mine", "U+00A0"),
        ("job:\n  setup: module\xa0load a", "U+00A0"),
        ("job:\n  account: \u201cabc\u201d", "left double quotation mark"),
        ("job:\n  account: abc\u200b", "zero width space"),
        ("\ufeffname: a", "U+FEFF"),
        ("optim:\n  lr: 3e\u20134", "en dash"),
        ("model:\n  seq\uff1a8", "fullwidth colon"),
        ("model: {seq: \u0668}", "arabic-indic digit eight"),
        ("m\u043edel: {}", "cyrillic small letter o"),
        ("Model: {}", "Did you mean model?"),
        ("env: {A: ${name}}", "in quotes"),
        ("data: !include data.yaml", "the tag !include"),
        ('run_dir: "a\\0"', "U+0000"),
        ('name: "\\ud800"', "not UTF-8"),
        ("name: größe".encode("cp1252"), "mine.yaml:1: this is not UTF-8"),
        (b"name: a\0", "Save it as plain UTF-8"),
    ],
)
def test_what_cannot_be_read_as_meant_is_named(text, message):
    assert message in errors(text)[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("job.account=a\xa0job.time=1h", "no-break space"),
        ("job.account=\u2018a\u2019", "left single quotation mark"),
        ("\u2013dry-run", "en dash"),
        ("name=gr\udcf6\udcdfe", "not UTF-8"),
    ],
)
def test_a_pasted_override_is_named(override, message):
    assert message in errors("", override)[0]


def test_such_characters_stay_where_they_may_be_meant():
    assert load('name: "\u201ca\xa0"\nenv:\n  A: l\u2019a\u3000b').env == {"A": "l\u2019a\u3000b"}


def test_an_empty_profile_is_blamed_for_what_it_lacks():
    write("centre.yaml", "")
    assert errors("", "site=centre")[0].startswith("centre.yaml: site.node.cores is not set")


def test_a_mappings_own_keys_beat_those_that_it_merges():
    assert load("site: {env: &a {A: x}}\nenv: {A: y, <<: *a}").env == {"A": "y"}


def test_a_personal_profile_is_detected_in_any_case_and_among_an_editors_files(monkeypatch):
    monkeypatch.setattr(this_machine, "cluster_name", lambda: "hawk")
    write(layers.personal_sites_dir() / "hawk.yml", "detect: {cluster_name: Hawk}")
    write(layers.personal_sites_dir() / "._hawk.yaml", b"\0\5\x16\7")
    assert layers.detect_site(Findings()) == "hawk"


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_other_programs_files_read_the_same_however_they_are_saved(save):
    write("a model/config.json", save(json.dumps(LLAMA, indent=1)))
    assert PretrainedModel.at("a model", None).keys["model.ffn"] == 128
    write("saves/latest_checkpointed_iteration.txt", save("20\n"))
    write("saves/iter_0000020/metadata.json", save('{"sharded_backend": "torch_dist"}'))
    write("saves/iter_0000020/.metadata", "")
    assert find_checkpoint(Path("saves"), None) == Path("saves/iter_0000020")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n\u201cmodel_type": 1}', "line 2.*left double quotation mark"),
        ("[]", "not a JSON object"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (json.dumps(LLAMA | {"tie_word_embeddings": "false"}), "must be true or false"),
        (json.dumps(LLAMA | {"rope_scaling": "llama3"}), "must be an object"),
        (json.dumps(LLAMA | {"rms_norm_eps": None}), "rms_norm_eps as a number"),
        (json.dumps(LLAMA | {"rope_scaling": {"rope_type": "llama3"}}), "does not give rope_scaling.factor"),
        (json.dumps(LLAMA | {"architectures": 7}), "must be a list"),
        (json.dumps(LLAMA | {"hidden_size": "64"}), "hidden_size as a whole number"),
    ],
)
def test_an_edited_model_config_is_explained(text, message):
    write("model/config.json", text)
    with pytest.raises(InputError, match=message):
        PretrainedModel.at("./model", None)
