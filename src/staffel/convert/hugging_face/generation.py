"""Continues a prompt with an export, by transformers' `generate` on the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from staffel.errors import InputError

# Below this, dividing the logits by the temperature can overflow, and sampling is greedy in effect.
_LOWEST_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Prompt:
    text: str
    is_chat: bool  # Whether the text is a user's message, which goes through the chat template.
    reads_special_tokens: bool  # Whether a special token's spelling in the text may give that token.
    eod: int | None  # None means the tokenizer's end token.


@dataclass(frozen=True)
class Continuation:
    text: str  # Without the prompt, and without the token that ended it.
    prompt_ids: list[int]
    ids: list[int]
    finish_reason: str  # `stop` for an end token, `length` for the most new tokens, or `context` for the model's.


def continue_prompt(directory: Path, prompt: Prompt, max_tokens: int, temperature: float, seed: int) -> Continuation:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except ValueError:
        version = transformers.__version__
        raise InputError(
            f"transformers {version} does not know this run's architecture. Install a newer one."
        ) from None
    options = {} if prompt.reads_special_tokens else {"split_special_tokens": True}
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False, **options)
    prompt_ids = _chat_ids(tokenizer, prompt.text) if prompt.is_chat else _document_ids(tokenizer, prompt)
    if (room := config.max_position_embeddings - len(prompt_ids)) < 1:
        raise InputError(
            f"The prompt has {len(prompt_ids):,} tokens, and the model's context is "
            f"{config.max_position_embeddings:,}. Shorten the prompt."
        )
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(directory, torch_dtype="auto")
    stop = model.generation_config.eos_token_id
    stop_ids = stop if isinstance(stop, list) else [stop]
    is_sampled = temperature >= _LOWEST_TEMPERATURE
    # This replaces an imported model's own settings, such as a repetition penalty.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=min(max_tokens, room),
        eos_token_id=stop,
        pad_token_id=stop_ids[0],
        # `model.vocab` may be padded beyond the tokenizer's ids.
        suppress_tokens=sorted(set(range(config.vocab_size)) - set(tokenizer.get_vocab().values())) or None,
        do_sample=is_sampled,
        **({"temperature": temperature, "top_k": 0} if is_sampled else {}),
    )
    torch.manual_seed(seed)
    given = torch.tensor([prompt_ids])
    ids = model.generate(given, attention_mask=torch.ones_like(given))[0, len(prompt_ids) :].tolist()
    has_stopped = ids[-1] in stop_ids
    text = _decoded(tokenizer, prompt_ids, ids[:-1] if has_stopped else ids)
    return Continuation(text, prompt_ids, ids, "stop" if has_stopped else "length" if max_tokens <= room else "context")


def _document_ids(tokenizer: Any, prompt: Prompt) -> list[int]:
    """Return the ids with which a document of this text began in training. The export's tokenizer knows its start."""
    start, ids = tokenizer("").input_ids, tokenizer(prompt.text, add_special_tokens=False).input_ids
    ids = ids if ids[: len(start)] == start else start + ids
    eod = tokenizer.eos_token_id if prompt.eod is None else prompt.eod
    if not ids and eod is None:
        raise InputError("The prompt is empty, and the run has no token that precedes a document. Give some text.")
    # Without a start token, a document follows the end of another.
    return ids or [eod]


def _chat_ids(tokenizer: Any, message: str) -> list[int]:
    if not tokenizer.chat_template:
        raise InputError("The run's tokenizer has no chat template. Use --no-chat.")
    try:
        messages = [{"role": "user", "content": message}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise InputError(f"The chat template fails on the prompt ({error}). With --no-chat, write the turns.") from None
    return tokenizer(text, add_special_tokens=False).input_ids


def _decoded(tokenizer: Any, prompt_ids: list[int], ids: list[int]) -> str:
    """Return the text that the ids add. Decoded alone, they would lose a leading space with SentencePiece."""
    before, whole, alone = (
        tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (prompt_ids, prompt_ids + ids, ids)
    )
    return whole.removeprefix(before) if whole.startswith(before) else alone
