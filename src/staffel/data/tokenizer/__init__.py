"""Loads tokenizers of three kinds: Hugging Face's, SentencePiece's, and the built-in one for bytes."""

# OLD API: use the modules that these names come from.
from staffel.bundled.extras import library
from staffel.data.model_files import expanded
from staffel.data.tokenizer.encoding import Tokenizer, load_tokenizer
from staffel.data.tokenizer.files import BYTES, canonical_name, file_beside, read_template, token_names
from staffel.data.tokenizer.vocabulary import Vocabulary, find_vocabulary, frame_of

__all__ = [
    "BYTES",
    "Tokenizer",
    "Vocabulary",
    "canonical_name",
    "expanded",
    "file_beside",
    "find_vocabulary",
    "frame_of",
    "library",
    "load_tokenizer",
    "read_template",
    "token_names",
]
