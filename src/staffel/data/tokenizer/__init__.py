"""Loads tokenizers of three kinds: Hugging Face's, SentencePiece's, and the built-in one for bytes."""
