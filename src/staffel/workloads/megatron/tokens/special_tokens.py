"""Checks a submission's tokens against its weights, and stores in its spec which special tokens they will know."""

import functools
from collections.abc import Sequence
from contextlib import suppress

from staffel.data.corpus.datasets import Dataset
from staffel.data.corpus.special_token_detector import SpecialTokenDetector
from staffel.data.provenance import TokenizerIdentity
from staffel.errors import InputError
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Learnt, Spec
from staffel.workloads.megatron.init_from.parent_checkpoint import Lineage
from staffel.workloads.megatron.tokens.learnt_tokens import first_at_hand
from staffel.workloads.megatron.tokens.weights_tokenizer import WeightsTokenizer, weights_tokenizer

_WAY_OUT = "To train on the files as they are, set data.allow_bos_mismatch=true."
_NO_STOP = (
    "the answers end with no special token, so the model will learn none that stops generation. "
    "Let the chat template end each answer with {{ eos_token }}."
)


def settle_special_tokens(
    spec: Spec, sets: Sequence[Dataset], recorded: TokenizerIdentity | None, lineage: Lineage, findings: Findings
) -> None:
    """Set `data.learnt`. Only data that is new to the run is checked, so that a stored run goes on as it is."""
    accepted, spec.data.learnt = lineage.accepted, Learnt()
    old_sets = [Dataset.from_json(each) for each in accepted.read("data")] if accepted else []
    is_new_data = not _files(sets) <= _files(old_sets)
    if accepted and _files(sets) == _files(old_sets) and (stored := accepted.spec().data.learnt).stop_ids is not None:
        spec.data.learnt = stored
        return
    weights = weights_tokenizer(lineage, findings)
    # That a run's own recorded tokenizer cannot change is one of the rules for changes.
    if weights and is_new_data and not (lineage.resumes and recorded and weights.fingerprint):
        weights.check(spec, recorded, findings)
    if findings.errors:
        return
    places = [spec.data.tokenizer, recorded.name if recorded else None, *(weights.places if weights else ())]
    vocabulary = functools.cache(lambda: first_at_hand(places, recorded.fingerprint if recorded else None))
    framing = SpecialTokenDetector(vocabulary, weights.bos if weights else None)
    if is_new_data and not spec.data.allow_bos_mismatch:
        _check_starts(_starts(framing, sets), weights, findings)
    # Without the tokenizer the keys stay unset, and an export works them out.
    with suppress(InputError):
        spec.data.learnt = learnt = framing.learnt_tokens(sets)
        if not learnt.stop_ids and any(each.has_examples and each.weight is not None for each in sets):
            findings.warn(("data.sets", "data.chat_template"), _NO_STOP)
        learnt.stop_ids = sorted({*(weights.stop_ids if weights else ()), *(learnt.stop_ids or ())})


def _files(sets: Sequence[Dataset]) -> set[tuple[str, bool]]:
    """Return each token file's fingerprint, and whether it is only validated on."""
    return {(shard.file.fingerprint, each.weight is None) for each in sets for shard in each.shards}


def _starts(framing: SpecialTokenDetector, sets: Sequence[Dataset]) -> dict[int | None, str]:
    """Examples are left out, since their chat template decides how they start."""
    starts: dict[int | None, str] = {}
    for each in (each for each in sets if not each.has_examples):
        # Only the tokenizer can tell whether a frequent first id is a start token. If it is missing, skip the set.
        with suppress(InputError):
            starts |= framing.start_tokens(each)
    return starts


def _check_starts(starts: dict[int | None, str], weights: WeightsTokenizer | None, findings: Findings) -> None:
    def described(start: int | None) -> str:
        return f"the documents of {starts[start]} start with {'no start token' if start is None else f'id {start}'}"

    if weights and weights.bos is not None and (others := [start for start in starts if start != weights.bos]):
        difference = f"{described(others[0])}, and the weights of {weights.owner} have learnt id {weights.bos} there"
        remedy = f"Tokenise them again with --bos={weights.bos}"
    elif len(starts) > 1:
        one, other, *_ = starts
        difference = f"{described(one)}, and {described(other)}"
        remedy = f"Tokenise the latter again with {'--no-bos' if one is None else f'--bos={one}'}"
    else:
        return
    findings.error(("data.sets", "validation.sets"), f"{difference}. {remedy}. {_WAY_OUT}")
