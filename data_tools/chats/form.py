"""How a template closes the assistant's turns, as it shows on made-up chats."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from data_tools.chats.messages import Message
from data_tools.chats.template import Template

_TEXTS = ("First question", "First answer", "Second question", "Second answer")
MADE_UP = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, _TEXTS, strict=True)]
_ARGUMENT, _ID = "Argument", "123456789"
_CALL = {"id": _ID, "type": "function", "function": {"name": "function", "arguments": {"text": _ARGUMENT}}}
_WITH_A_CALL: list[Message] = [
    MADE_UP[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Result", "tool_call_id": _ID, "name": "function"},
]


def shared_start(one: str, other: str) -> str:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, len(other))]


def with_text_arguments(messages: list[Message]) -> list[Message]:
    def as_text(call: dict) -> dict:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


@dataclass(frozen=True)
class Form:
    # The tokens that end a turn. The first ends a last answer, and the last a tool call.
    ends: list[str]
    # Whether an answer ends only with the token that begins the next turn, as GLM's does.
    leaves_last_open: bool
    # Whether a tool call's arguments must be JSON in a string.
    takes_text_arguments: bool
    # The added tokens by which it tells roles apart. They need not be marked as special.
    markup: set[str]
    # What it writes in the style of such a token, though the tokenizer has none.
    spelled: list[str]

    @staticmethod
    def of(template: Template, added: re.Pattern[str], options: Mapping[str, Any]) -> "Form":
        """`added` matches the tokenizer's added tokens. Raises a ValueError that says what is wrong."""
        text = template.render(MADE_UP, options)
        if absent := [part for part in _TEXTS if text.count(part) != 1]:
            raise ValueError(f"it does not write a chat's {absent[0].lower()} once")
        opening, last = text.partition(_TEXTS[2])[0], text.partition(_TEXTS[3])[2]
        earlier, is_open = opening.partition(_TEXTS[1])[2], not last.strip()
        # What follows an answer wherever it stands. Some templates go on to prompt for the next, unasked.
        closing = added.findall(shared_start(last, earlier))
        prompts_if_asked = text != template.render(MADE_UP, options, prompts=True)
        if template.eos_token in closing:
            ends = [template.eos_token]
        elif closing and prompts_if_asked:
            ends = closing[-1:]
        else:
            ends = [_first_token(added, tail) for tail in ([earlier] if is_open else [last, earlier])]
        takes_text = False
        for messages in (_WITH_A_CALL, with_text_arguments(_WITH_A_CALL)):
            with suppress(ValueError):  # it may have no tools, which a chat with one is told
                call = template.render(messages[:2], options)
                if is_open:
                    longer = template.render(messages, options)
                    tokens = added.findall(longer, len(call))[:1] if longer.startswith(call) else []
                else:
                    tokens = added.findall(call.partition(_ARGUMENT)[2])
                if _ARGUMENT in call and set(tokens).isdisjoint(ends):
                    ends += tokens[-1:] if prompts_if_asked else tokens[:1]
                takes_text = messages is not _WITH_A_CALL
                break
        spelled = sorted(set(re.findall(r"<\|\w+\|>|<\w+_\w+_\w+>", added.sub(" ", opening))))
        return Form(list(dict.fromkeys(ends)), is_open, takes_text, set(added.findall(opening)), spelled)

    def closing(self, last: Message) -> str:
        """What to put after a chat, so that its last turn teaches the model to stop."""
        if not self.leaves_last_open or last["role"] != "assistant":
            return ""
        return self.ends[-1 if "tool_calls" in last else 0]


def _first_token(added: re.Pattern[str], tail: str) -> str:
    """Of what follows an answer."""
    before = tail[: token.start()] if (token := added.search(tail)) else tail
    if spelled := re.search(r"<[^<>\n]+>|\[[^][\n]+]", before):
        raise ValueError(
            f"it ends an answer with {spelled[0]!r}, which is no token of the tokenizer; "
            "add it with --tokenizer-special-tokens"
        )
    if not token:
        raise ValueError("it ends an answer with no special token, so a model would not learn to stop")
    return token[0]
