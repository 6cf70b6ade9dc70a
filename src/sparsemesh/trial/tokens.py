"""A trial's text as one row of tokens."""

from pathlib import Path
from typing import Any
from unicodedata import normalize

from transformers import AutoTokenizer

from sparsemesh.trial.models import is_built_in, loading
from sparsemesh.trial.records import Chat
from sparsemesh.trial.text import Text


def _tokenizer(name: str) -> Any:
    if is_built_in(name) or (Path(name).is_dir() and not any(Path(name).glob("tokenizer*"))):
        return None
    with loading(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _render(chat: Chat, tokenizer: Any, name: str) -> str:
    if getattr(tokenizer, "chat_template", None) is None:
        raise ValueError(
            f'{chat.where} has "messages", and {name!r} has no chat template; '
            'give a --model whose tokenizer has one, or records with a "text"'
        )
    try:
        text: str = tokenizer.apply_chat_template(chat.messages, tools=chat.tools, tokenize=False)
    except Exception as error:  # A template is a program, and raises what it likes.
        raise ValueError(f"{chat.where}: the chat template refuses it ({error}); change or remove it") from error
    return text


def _encode(record: str | Chat, tokenizer: Any, name: str) -> list[int]:
    """A template writes its own special tokens. A text gets the tokenizer's, and ends as documents do."""
    is_chat = isinstance(record, Chat)
    text = normalize("NFC", _render(record, tokenizer, name) if isinstance(record, Chat) else record)
    if tokenizer is None:
        return list(f"{text}\n\n".encode())
    tokens: list[int] = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
    end = tokenizer.eos_token_id
    return tokens if is_chat or end is None or tokens[-1:] == [end] else [*tokens, end]


def tokenize(name: str, text: Text, vocabulary: int) -> tuple[list[int], str]:
    """The text's tokens, and what made them: the model's tokenizer, or UTF-8 bytes where it has none."""
    tokenizer = _tokenizer(name)
    source = "bytes" if tokenizer is None else "tokens"
    if isinstance(text, str):
        tokens = list(text.encode()) if tokenizer is None else tokenizer(text, verbose=False)["input_ids"]
    else:
        tokens = [token for record in text for token in _encode(record, tokenizer, name)]
    if len(tokens) < 2:
        raise ValueError("--text is shorter than two tokens, so there is nothing to predict; give a longer file")
    if max(tokens) >= vocabulary:
        raise ValueError(
            f"--model: the text's {source} reach {max(tokens)}, but {name!r} has {vocabulary} embeddings; "
            "save the model's own tokenizer beside it"
        )
    return tokens, source
