"""A field under `megatron:` that should change the result, and would be ignored, is refused in a new run."""

import json

import pytest
from support.planning import load_plan_spec

from staffel.errors import InputError
from staffel.run.events import Ended
from staffel.spec.findings import Findings
from staffel.spec.validation.megatron_fields import check_ignored_fields


def errors(overrides, before=None):
    def spec(text):
        found = load_plan_spec(" ".join(each for each in text.split() if not each.startswith("megatron.")), "h100")
        pairs = (each.removeprefix("megatron.").split("=") for each in text.split() if each.startswith("megatron."))
        found.megatron = {name: json.loads(value) for name, value in pairs}
        return found

    check_ignored_fields(spec(overrides), None if before is None else spec(before), findings := Findings())
    return findings.errors


@pytest.mark.parametrize(
    ("field", "others"),
    [
        ("megatron.apply_residual_connection_post_layernorm=true", ""),
        ("megatron.fp8_wgrad=false", "train.precision=fp8"),
        ("megatron.glu_linear_offset=1", "model.activation=gelu"),
        ("megatron.activation_func_clamp_value=7", "megatron.bias_activation_fusion=true"),
    ],
)
def test_an_ignored_field_is_refused_unless_the_run_has_had_it(field, others):
    both = f"{field} {others}"
    (error,) = errors(both)
    assert f"{field.partition('=')[0]} would be ignored" in error
    assert errors(both, before=others) == [error]
    assert errors(both, before=both) == []
    assert not others or errors(field) == []


def test_submit_refuses_it_in_a_new_run_and_goes_on_with_a_stored_one(lab, monkeypatch):
    settings = ("run_dir=run", "megatron.apply_residual_connection_post_layernorm=true")
    with pytest.raises(InputError, match="would be ignored"):
        lab.freeze(lab.spec, *settings)
    with monkeypatch.context() as earlier:
        earlier.setattr("staffel.workloads.megatron.planner.check_ignored_fields", lambda *_: None)
        run = lab.freeze(lab.spec, *settings).run
    run.require_submission().record(Ended(state="failed", cause="memory", detail=""))
    assert lab.freeze(run.path).spec().megatron == {"apply_residual_connection_post_layernorm": True}
