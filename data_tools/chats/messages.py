"""A chat as data sets store it, in OpenAI's form or in ShareGPT's, as the messages that a template takes."""

import json
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "chatgpt": "assistant", "bard": "assistant"}
_ROLES |= {"bing": "assistant", "observation": "tool", "function": "tool", "function_response": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "environment")
# Templates disagree on the name, so a turn's reasoning is given under each.
REASONING = ("reasoning_content", "reasoning", "thinking")
# Under any of these, a 0 or `false` says that a turn is not to be learned.
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
# What a record may have beside its turns.
RECORD_KEYS = ("system", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    # What else the template is given: `tools`, and the record's `chat_template_kwargs`.
    options: dict[str, Any]

    def words(self) -> str:
        return "\n".join(message["content"] for message in self.messages).encode(errors="replace").decode()


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(t, dict) and ("role" in t or "from" in t) for t in value)


def read_chat(turns: list[dict], record: dict) -> Chat:
    """Raises a ValueError that says what is wrong."""
    messages = [_message(number, turn) for number, turn in enumerate(turns, 1)]
    if (system := _text(record.get("system") or "", "'system'")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    options = _decoded(record.get("chat_template_kwargs") or {}, "'chat_template_kwargs'", dict)
    return Chat(messages, read_options(options | ({"tools": record["tools"]} if record.get("tools") else {})))


def read_options(given: dict[str, Any]) -> dict[str, Any]:
    """For a template. Raises a ValueError that says what is wrong."""
    options = {name: value for name, value in given.items() if value is not None}
    if tools := _decoded(options.pop("tools", None) or [], "'tools'", list):
        options["tools"] = [_wrapped(_decoded(tool, "a tool", dict)) for tool in tools]
    return options


def _text(content: Any, whose: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        texts = [part.get("text", part.get("value")) for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ValueError(f"{whose} holds something other than text; write it as one string")
    return content


def _message(number: int, turn: dict) -> Message:
    # Parquet gives each turn every field that any turn has.
    message = {key: value for key, value in turn.items() if value is not None}
    role, content = message.pop("role", message.pop("from", "")), message.pop("content", message.pop("value", None))
    if role == "function_call":
        role, content, message["tool_calls"] = "assistant", "", content
    role = _ROLES.get(str(role).lower(), str(role).lower())
    if role not in _KNOWN_ROLES:
        raise ValueError(f"turn {number} has the role {role[:40]!r}; use one of {', '.join(_KNOWN_ROLES)}")
    if content is None and message.keys().isdisjoint(("tool_calls", "function_call", *REASONING)):
        raise ValueError(f"turn {number} has no text; give it under 'content' or 'value'")
    content = _text("" if content is None else content, f"turn {number}")
    for key in filter(message.__contains__, _WEIGHTS if role == "assistant" else ()):
        if message[key] not in (0, 1):
            raise ValueError(f"turn {number} has the {key} {str(message[key])[:40]!r}; write the number 0 or 1")
        message["weight"] = message[key] and message.get("weight", 1)
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = _decoded(calls, f"the tool call of turn {number}", list | dict)
        message["tool_calls"] = [_call(number, call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next(filter(None, [message.pop(key, None) for key in REASONING]), None):
        if not isinstance(reasoning, str):
            raise ValueError(f"the reasoning of turn {number} is not text; write it as one string")
        message |= dict.fromkeys(REASONING, reasoning)
    return {"role": role, "content": content} | message


def _call(number: int, call: Any) -> dict:
    """OpenAI's arguments are JSON in a string, which a template would quote once more."""
    call = _wrapped(_decoded(call, f"a tool call of turn {number}", dict))
    if not isinstance(function := call["function"], dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call of turn {number} names no function; give it a name and arguments")
    arguments = _decoded(function.get("arguments") or {}, f"the arguments of turn {number}", dict)
    return call | {"function": function | {"arguments": arguments}}


def _wrapped(function: dict) -> dict:
    return function if "function" in function else {"type": "function", "function": function}


def _decoded(value: Any, what: str, kind: Any) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is not valid JSON") from None
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be {'a list' if kind is list else 'an object'}")
    return value
