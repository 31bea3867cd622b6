"""Which special tokens a run's weights have learnt: from its data, and from the model that it started from."""

import functools
from contextlib import suppress

from staffel.convert.export import recorded_tokenizer
from staffel.convert.hugging_face.tokenizer_files import DEFINITION
from staffel.data.corpus.datasets import Dataset
from staffel.data.corpus.special_token_detector import SpecialTokenDetector
from staffel.data.tokenizer.vocabulary import Vocabulary, find_vocabulary
from staffel.errors import InputError, StaffelError
from staffel.run.directory import Submission
from staffel.spec.schema.trainer import Learnt


def first_at_hand(places: list[str | None], fingerprint: str | None) -> Vocabulary:
    """Return the tokenizer from the first of the places that still has it. Raises InputError if none does."""
    faults = []
    for place in dict.fromkeys(filter(None, places)):
        try:
            if fingerprint in (None, (found := find_vocabulary(place)).fingerprint):
                return found
            faults.append(f"{place} has other ids.")
        except InputError as error:
            faults.append(str(error))
    raise InputError(" ".join(faults) or "The tokenizer is unknown.")


def places_of(submission: Submission) -> list[str | None]:
    """Return where a submission's tokenizer may be. The run's copy of an imported one comes last."""
    recorded, origin = recorded_tokenizer(submission), submission.run.init_from_dir
    copy = str(origin) if (origin / DEFINITION).exists() else None
    return [submission.spec().data.tokenizer, recorded.name if recorded else None, copy]


def learnt_in(submission: Submission, named: str | None = None) -> Learnt:
    """Return what `submit` has stored, or else what the token files show. `named` is where the tokenizer is.

    A submission has nothing stored if it is of an earlier release, or if its tokenizer was not at hand.
    """
    stored, recorded = submission.spec().data.learnt, recorded_tokenizer(submission)
    if stored.stop_ids is not None:
        return stored
    places, fingerprint = [named, *places_of(submission)], recorded.fingerprint if recorded else None
    framing = SpecialTokenDetector(functools.cache(lambda: first_at_hand(places, fingerprint)), None)
    sets = [Dataset.from_json(each) for each in submission.read("data")]
    with suppress(StaffelError, OSError):
        return framing.learnt_tokens(sets)
    # The token files are gone. Of plain text, the record says all.
    if recorded and not any(each.has_examples for each in sets):
        return Learnt(recorded.bos, [])
    return Learnt(recorded.bos if recorded else None)
