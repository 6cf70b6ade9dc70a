"""Training data as JSON records, each with a `text` or with `messages`."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

_FORM = 'write one record a line, as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
# With these between records, a JSON array reads like its lines.
_BETWEEN = re.compile(r"[\s,\[\]]*")
_DECODER = json.JSONDecoder()


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    # Many templates drop a message whose role they do not know, without a word.
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any) -> Any:
        """It may be a list of parts, which a template for text alone would print as a list."""
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError('every part needs a "text", since the trial reads no images or sound')
        return "".join(part["text"] for part in content)


class _Record(BaseModel):
    text: str | None = None
    messages: list[_Message] | None = None
    tools: list[dict[str, Any]] | None = None


class Chat(NamedTuple):
    """A conversation, as a chat template takes it."""

    where: str
    """How a message about it begins."""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None


def looks_like_records(text: str) -> bool:
    """Whether it begins with a JSON object's first key, or a list of them does."""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text) is not None


def _values(text: str, source: str, is_cut: bool) -> Iterator[tuple[str, Any]]:
    start, end, line = 0, 0, 1
    while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
        line, start = line + text.count("\n", start, between.end()), between.end()
        where = f"{source}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if is_cut and text.find("\n", error.pos) < 0:
                return
            at = f"column {error.colno}" + f" of line {error.lineno}" * (error.lineno != line)
            raise ValueError(f"{where} is not JSON ({error.msg.removesuffix(' at')} at {at}); {_FORM}") from error
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{where} is nested too deeply, or has too long a number; {_FORM}") from error
        yield where, value


def _calls_a_tool(message: Any) -> bool:
    return isinstance(message, dict) and bool(message.get("tool_calls"))


def _document(where: str, value: Any) -> str | Chat | None:
    if not isinstance(value, dict):
        raise ValueError(f"{where} is not a JSON object; {_FORM}")
    if not value.keys() & {"text", "messages"}:
        keys = ", ".join(map(json.dumps, list(value)[:8])) or "no keys"
        raise ValueError(f'{where} has {keys}, but no "text" or "messages"; {_FORM}')
    if isinstance(messages := value.get("messages"), list):
        value = value | {"messages": [{"content": ""} | each if _calls_a_tool(each) else each for each in messages]}
    try:
        json.dumps(value, ensure_ascii=False).encode()
        record = _Record.model_validate(value)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ValueError(f"{where} has {half}, which is half of a character; remove it") from error
    except ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in first["loc"])[1:]
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        cause += f", not {first['input']!r:.40}" if first["type"] == "literal_error" else ""
        raise ValueError(f"{where}, {field}: {cause.removeprefix('Value error, ')}; {_FORM}") from error
    if record.messages:
        # A table's export gives every message the keys of all, with nulls, and templates ask whether a key is there.
        return Chat(where, [each.model_dump(exclude_none=True) for each in record.messages], record.tools)
    return record.text


def parse_records(text: str, source: str, is_cut: bool) -> list[str | Chat]:
    """Those that are not empty. If the text `is_cut`, its last may be incomplete. Errors begin with `source`."""
    if documents := [found for each in _values(text, source, is_cut) if (found := _document(*each))]:
        return documents
    raise ValueError(f"{source} has no whole record with text in it; {_FORM}")
