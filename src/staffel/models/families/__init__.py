"""The model families. Each is one module that converts its config and weights to and from Hugging Face's."""
