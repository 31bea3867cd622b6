"""What the weights that a submission goes on from know of tokens, and whether its data means the same by them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from staffel.bundled.extras import install_extra
from staffel.convert.export import recorded_tokenizer
from staffel.convert.hugging_face.tokenizer_files import DEFINITION, published_generation
from staffel.data.model_files import CONFIG, model_file
from staffel.data.provenance import TokenizerIdentity
from staffel.data.tokenizer.files import canonical_name
from staffel.data.tokenizer.vocabulary import Vocabulary, find_vocabulary
from staffel.errors import InputError
from staffel.run.directory import Submission
from staffel.spec.findings import Findings
from staffel.spec.schema.trainer import Spec
from staffel.workloads.megatron.init_from.parent_checkpoint import Lineage
from staffel.workloads.megatron.tokens.learnt_tokens import first_at_hand, learnt_in, places_of

# Publishers keep ids spare under such names, and a later model of the family gives some of them a meaning.
_SPARE = re.compile(r"[<\[]\|?(reserved|unused|extra|control|special|placeholder|dummy)\w*\d\|?[>\]]", re.IGNORECASE)


@dataclass(frozen=True)
class WeightsTokenizer:
    owner: str  # The model or the run, for messages.
    places: Sequence[str | None] = ()  # Where the tokenizer may be. Its usual name comes first.
    fingerprint: str | None = None  # Unset, if only its name is known.
    bos: int | None = None
    stop_ids: Sequence[int] = ()

    @classmethod
    def of_run(cls, submission: Submission) -> "WeightsTokenizer":
        recorded, learnt, origin = recorded_tokenizer(submission), learnt_in(submission), submission.run.init_from_dir
        published = published_generation(str(origin))["eos_token_id"] if (origin / CONFIG).exists() else []
        fingerprint, stop_ids = recorded.fingerprint if recorded else None, [*published, *(learnt.stop_ids or ())]
        return cls(submission.run.path.name, places_of(submission), fingerprint, learnt.bos, stop_ids)

    @classmethod
    def of_model(cls, source: str, *, may_install: bool) -> "WeightsTokenizer | None":
        """Return that of a Hugging Face model, or None if the model comes without a tokenizer."""
        place = source if model_file(source, DEFINITION) else model_file(source, "tokenizer.model")
        if place is None:
            return None
        if may_install:
            install_extra("data")
        vocabulary = find_vocabulary(str(place))
        return cls(source, [str(place)], vocabulary.fingerprint, vocabulary.added_bos)

    def check(self, spec: Spec, recorded: TokenizerIdentity | None, findings: Findings) -> None:
        """Refuse data whose ids mean other tokens than they do to the weights."""
        name = recorded.name if recorded else spec.data.tokenizer
        own_names = [canonical_name(place) for place in self.places if place]
        if not name or not own_names or (recorded and recorded.fingerprint == self.fingerprint):
            return
        if canonical_name(name) in own_names and not (recorded and self.fingerprint):
            return
        try:
            ours = first_at_hand([spec.data.tokenizer, name], recorded.fingerprint if recorded else None)
            if ours.fingerprint == self.fingerprint:
                return
            difference = _difference(ours, first_at_hand(list(self.places), self.fingerprint))
        except InputError as error:
            if not (recorded and self.fingerprint):
                text = f"the data's tokenizer, {name}, cannot be compared with that of {self.owner}. {error}"
                # Where the weights' tokenizer was only ever a name, the data's is taken on trust too.
                return (findings.error_unless_dry_run if self.fingerprint else findings.warn)(
                    ("data.tokenizer", "init_from"), text
                )
            difference = "their fingerprints differ"
        if difference:
            findings.error(
                ("data.tokenizer", "data.sets", "init_from"),
                f"the data's tokenizer, {name}, is not that of the weights of {self.owner}: {difference}. "
                f"Tokenise the data with {own_names[0]}, and leave out data.tokenizer.",
            )


def weights_tokenizer(lineage: Lineage, findings: Findings) -> WeightsTokenizer | None:
    """Return what the weights know. None if they are new, or come without a tokenizer."""
    if lineage.trainer:
        return WeightsTokenizer.of_run(lineage.trainer)
    if not (source := lineage.model):
        return None
    try:
        return WeightsTokenizer.of_model(source, may_install=not findings.dry_run)
    except InputError as error:
        findings.error_unless_dry_run(
            "init_from.path", f"the tokenizer of {source} cannot be compared with the data's. {error}"
        )
        return None


def _difference(ours: Vocabulary, theirs: Vocabulary) -> str | None:
    """Name an id that has two meanings. Tokens that only one of them has added do not count."""
    their_tokens = {id_: token for token, id_ in theirs.ids.items()}
    for token, id_ in sorted(ours.ids.items(), key=lambda pair: pair[1]):
        other = their_tokens.get(id_, token)
        if token != other and not (_SPARE.fullmatch(token) or _SPARE.fullmatch(other)):
            return f"id {id_} is {token!r} in the data, and {other!r} to the weights"
    further = (ours.ids.keys() - theirs.ids.keys()) | (theirs.ids.keys() - ours.ids.keys())
    for vocabulary in (ours, theirs):
        ordinary = [it for it in further & vocabulary.ids.keys() if vocabulary.ids[it] not in vocabulary.added_ids]
        if ordinary := [it for it in ordinary if not _SPARE.fullmatch(it)]:
            return f"only one of them has the token {min(ordinary)!r}"
    return None
