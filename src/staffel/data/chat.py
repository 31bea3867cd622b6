"""A tokenizer's chat template, and the ids that it makes of an example."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from jinja2 import TemplateSyntaxError
from numpy.typing import NDArray

from staffel.data.answers import Renderer
from staffel.data.conversations import ExampleError
from staffel.data.layouts import conversation_of
from staffel.data.records import is_unicode
from staffel.data.templates import compiled
from staffel.data.tokenfile import ANSWER
from staffel.data.tokenizer import Chat, Tokenizer, expanded, file_beside, read_template, token_names
from staffel.errors import InputError
from staffel.spec.hugging_face import read_settings


def for_examples(tokenizer: Tokenizer, template_file: str | None, option: str) -> Tokenizer:
    """With the user's template, or else its own. `option` is how the user names one."""
    name = tokenizer.identity.name
    if tokenizer.identity.kind != "huggingface":
        raise InputError(
            f"Instruction data needs a tokenizer.json, and {name} is none. `staffel export` of a run writes one."
        )
    settings = read_settings(file_beside(name, "tokenizer_config.json"))
    own = read_template(expanded(template_file)) if template_file else None
    templates = _published(name, settings) if own is None else {"default": own}
    if not templates.get("default"):
        fault = f"{template_file} is empty" if template_file else f"{name} has no chat template"
        raise InputError(f"{fault}. Name a Jinja file with {option}, or take an instruction model's tokenizer.")
    for source in templates.values():
        _check_syntax(source, template_file or f"{name}'s chat template")
    names = token_names(read_settings(file_beside(name, "special_tokens_map.json"))) | token_names(settings)
    end = {"eos_token": tokenizer.backend().id_to_token(tokenizer.identity.eod)}
    identity = dataclasses.replace(tokenizer.identity, chat_template=own)
    return Tokenizer(identity, tokenizer.definition, Chat(templates, end | names))


def example_encoder(tokenizer: Tokenizer) -> Callable[[Any], NDArray[np.uint32] | None]:
    """From a record to its ids, with `ANSWER` added to those of the answers. None if it has no answer."""
    assert tokenizer.chat is not None
    backend, chat = tokenizer.backend(), tokenizer.chat
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    renderers = {name: Renderer(source, chat.token_names, added) for name, source in chat.templates.items()}

    def encode(record: Any) -> NDArray[np.uint32] | None:
        if not (conversation := conversation_of(record)).answers:
            return None
        has_tools = conversation.variables["tools"] is not None and "tool_use" in renderers
        renderer = renderers["tool_use" if has_tools else "default"]
        conversation, text = renderer.fitted(conversation)
        spans = renderer.answers(conversation, text)
        if not is_unicode(text):
            raise ExampleError("it is not valid UTF-8")
        with tokenizer.at_work():
            encoding = backend.encode(text, add_special_tokens=False)
        ids, (starts, ends) = np.array(encoding.ids, np.uint32), np.array(encoding.offsets).reshape(-1, 2).T
        # Nothing predicts the first token.
        for start, end in spans:
            ids[1:][(ends[1:] > start) & (starts[1:] < end)] |= ANSWER
        return ids if ids.max(initial=0) >= ANSWER else None

    return encode


def _published(name: str, settings: dict[str, Any]) -> dict[str, str]:
    if default := file_beside(name, "chat_template.jinja"):
        files = {"default": default, "tool_use": file_beside(name, "additional_chat_templates/tool_use.jinja")}
        return {use: read_template(path) for use, path in files.items() if path}
    found = settings.get("chat_template") or {}
    with suppress(LookupError, TypeError):
        named = {each["name"]: each["template"] for each in found} if isinstance(found, list) else found
        named = named if isinstance(named, dict) else {"default": named}
        if all(isinstance(each, str) for each in named.values()):
            return named
    raise InputError(f"{name}'s tokenizer_config.json is damaged: its `chat_template` is not text.")


def _check_syntax(source: str, place: str) -> None:
    try:
        compiled(source)
    except TemplateSyntaxError as error:
        raise InputError(f"{place}:{error.lineno}: this is not Jinja: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise InputError(f"{place} is nested too deeply for Jinja.") from None
