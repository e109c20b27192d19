"""Recognises conversations: lists of messages, each a dict with a role and its content.

A chat template prints whatever it is given. But tables store conversations as JSON text, with nulls for missing
fields, or with one message to a row. This module undoes all that, so that the text is the same from any store.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from headwalk.errors import InputError

TEXT_FIELDS = ("text", "prompt", "sentence", "content", "input", "texts", "prompts", "sentences")
CONVERSATION_FIELDS = ("messages", "conversation", "conversations")
# Beside one of the others, a field of this name holds only a part of what the model would be given.
OTHER_PARTS = {"input": ("instruction", "context", "question"), "prompt": ("input",)}
MAX_MESSAGES = 10_000


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any = None


def is_message(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("role"), str)
        and ("content" in value or "tool_calls" in value)
    )


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and all(map(is_message, value))


def parsed(value: Any) -> Any:
    """Tables often keep what is nested as JSON text, either whole or an element at a time."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list | tuple | np.ndarray):
        return value
    return [parsed(part) if isinstance(part, str) else part for part in value]


def _without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(v, kept) for name, v in value.items() if v is not None or name in kept}
    is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
    return [_without_nulls(part, kept) for part in value] if is_list else value


def _tools(value: Any, is_merged: bool) -> list[Any] | None:
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return None
    tools = parsed(value)
    tools = [tools] if isinstance(tools, Mapping) else tools
    if isinstance(tools, str):
        raise InputError(f"A conversation's tools must be a list, or its JSON, not {tools[:60]!r}.")
    if not isinstance(tools, list):
        return None
    if isinstance(value, str):
        return tools or None
    # A schema's own nulls are defaults.
    return _without_nulls(tools, () if is_merged else ("default", "const")) or None


def conversation(messages: Iterable[Mapping], record: Mapping | None = None) -> Conversation:
    """With the `tools` of the record that holds it, which a template writes into the text.

    Arrow gives every struct of a column the fields of all of them, with nulls that a template would print. A null
    `tool_calls` is the sign of that. Elsewhere a null argument is the writer's own, and stays.
    """
    given = [dict(message) for message in messages]
    is_merged = any(message.get("tool_calls", ()) is None for message in given)
    kept = []
    for message in given:
        calls = message.get("tool_calls")
        if is_merged:
            message = _without_nulls(message)
        else:
            message = {name: part for name, part in message.items() if part is not None or name == "content"}
        kept.append({**message, "tool_calls": parsed(calls)} if isinstance(calls, str) else message)
    return Conversation(kept, _tools((record or {}).get("tools"), is_merged))


def conversation_in(record: Mapping, name: str) -> Conversation | None:
    """The conversation in a record's field: as messages or as their JSON, and with a prompt's completion."""
    value = parsed(record[name]) if name in CONVERSATION_FIELDS else record[name]
    if not is_conversation(value):
        return None
    completion = record.get("completion") if name == "prompt" else None
    return conversation([*value, *(completion if is_conversation(completion) else ())], record)  # type: ignore[misc]


def rival_of(name: str, record: Mapping[str, Any]) -> str | None:
    """Another field that might be the input as well as `name`, which was chosen only for what it is called."""
    if (plain := name.strip().casefold()) not in TEXT_FIELDS:
        return None
    for other in record:
        is_part = str(other).strip().casefold() in OTHER_PARTS.get(plain, ())
        if is_part or (other in CONVERSATION_FIELDS and conversation_in(record, other)):
            return other
    return None


def _thread(message: Mapping) -> list[Any]:
    return [
        message.get(f"{kind}_id")
        for kind in ("conversation", "conv", "dialogue", "chat", "thread", "session")
    ]


def with_messages_gathered(items: Iterable[Any]) -> Iterator[Any]:
    """Messages that follow one another are one conversation, until its id changes."""
    messages: list[Mapping] = []
    for item in items:
        if messages and not (is_message(item) and _thread(item) == _thread(messages[0])):
            yield conversation(messages)
            messages = []
        if is_message(item):
            messages.append(item)
            if len(messages) > MAX_MESSAGES:
                raise InputError(
                    f"More than {MAX_MESSAGES:,} messages follow one another, too many for one conversation. Put each "
                    "conversation in a list, or choose the content column to read each message as plain text."
                )
        else:
            yield item
    if messages:
        yield conversation(messages)
