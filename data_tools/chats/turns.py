"""Where the assistant's turns lie in a rendered chat, for a template that does not say.

A template may write a turn in another way once later ones follow, so the length of the chat so far tells nothing.
Instead a pin is put into each message that is not the assistant's, and is found again in the whole chat. A turn begins
after the pin before it, where the text that prompts for it ends. It ends with its last end token before the next pin.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from data_tools.chats.form import MADE_UP, Form, shared_start, with_text_arguments
from data_tools.chats.messages import REASONING, Chat, Message
from data_tools.chats.template import Template
from megatron_ext.common.errors import InputError

# A code point that Unicode keeps out of all text.
PIN = "\ufdd1"
_PINS = re.compile(f"{PIN}([0-9]+){PIN}")
# How much of a text must be found, for the text to count as rendered.
_SAMPLE = 16


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _pinned(messages: list[Message], at_start: bool) -> list[Message]:
    """Within the content's own spaces, which a template may trim. It may also skip an empty system prompt."""
    result = []
    for number, message in enumerate(messages):
        content = message["content"]
        if message["role"] != "assistant" and (
            number or content.strip() or message["role"] not in ("system", "developer")
        ):
            cut = len(content) - len(content.lstrip()) if at_start else len(content.rstrip())
            message = message | {"content": f"{content[:cut]}{PIN}{number}{PIN}{content[cut:]}"}
        result.append(message)
    return result


class Turns:
    def __init__(self, template: Template, added_tokens: Iterable[str], options: Mapping[str, Any]) -> None:
        """`added_tokens` are the tokenizer's."""
        self.template, self._added = template, any_of(token for token in added_tokens if token.strip())
        try:
            self.form = Form.of(template, self._added, options)
            self._ends = any_of(self.form.ends)
            self.find(Chat(MADE_UP, dict(options)), Counter())
        except ValueError as error:
            cause = str(error).replace(template.name, "it")
            cause += "" if "--tokenizer-special-tokens" in cause else "; mend it"
            raise InputError(
                f"the assistant's turns cannot be found with {template.name}: {cause}, or give another --chat-template"
            ) from None

    def find(self, chat: Chat, counts: Counter[str]) -> tuple[str, list[tuple[int, int]]]:
        """The chat's text, and the characters at which each turn that is learned begins and ends."""
        if self.form.takes_text_arguments:
            chat = Chat(with_text_arguments(chat.messages), chat.options)
        text = self.template.render(chat.messages, chat.options)
        messages, places = self._places(chat, text)
        text += self.form.closing(chat.messages[-1])
        self._require_tools(chat, text)
        spans = []
        for number, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            if number and chat.messages[number - 1]["role"] == "assistant":
                raise ValueError(f"turns {number} and {number + 1} are both the assistant's; join them")
            if number - 1 not in places:
                counts["turns that are not learned, since they answer nothing"] += 1
            elif message.get("weight") != 0:
                start = self._start(messages[:number], chat.options, text, places[number - 1])
                limit = min((place for place in places.values() if place > start), default=len(text))
                if not (ends := list(self._ends.finditer(text, start, limit))):
                    raise ValueError(
                        f"{self.template.name} ends turn {number + 1} with none of {' '.join(self.form.ends)}"
                    )
                spans.append((start, ends[-1].end()))
                self._require_all_of(chat, number, text[start : ends[-1].end()], counts)
        if not spans:
            raise ValueError("the chat has no turn of the assistant's to learn")
        return text, spans

    def _places(self, chat: Chat, text: str) -> tuple[list[Message], dict[int, int]]:
        """The pinned messages, and by its message's number the place of each pin in `text`."""
        for at_start in (False, True):
            messages = _pinned(chat.messages, at_start)
            pieces = _PINS.split(self.template.render(messages, chat.options))
            if "".join(pieces[::2]) == text:
                break
        else:
            raise ValueError(f"the turns cannot be found with {self.template.name}; does the chat have an empty one?")
        places, place = {}, 0
        for before, number in zip(pieces[::2], pieces[1::2], strict=False):
            places[int(number)] = place = place + len(before)
        for number, (message, plain) in enumerate(zip(messages, chat.messages, strict=True)):
            if message is not plain and number not in places:
                raise ValueError(f"{self.template.name} leaves out turn {number + 1}, whose role is {plain['role']}")
        return messages, places

    def _start(self, before: list[Message], options: Mapping[str, Any], text: str, pin: int) -> int:
        _, found, prompt = self.template.render(before, options, prompts=True).rpartition(
            f"{PIN}{len(before) - 1}{PIN}"
        )
        if not found:
            raise ValueError(f"{self.template.name} leaves turn {len(before)} out of the prompt that follows it")
        prompt = _PINS.sub("", prompt)
        if text.startswith(prompt, pin):
            return pin + len(prompt)
        # The prompt opens more than this turn has, such as its reasoning. They part after a token or a space.
        shared = shared_start(prompt, text[pin:])
        edges = [match.end() for pattern in (self._added, re.compile(r"\s")) for match in pattern.finditer(shared)]
        return pin + max(edges, default=0)

    def _require_tools(self, chat: Chat, text: str) -> None:
        for tool in chat.options.get("tools", ()):
            if isinstance(function := tool["function"], dict) and not _has(text, str(function.get("name", ""))):
                raise ValueError(f"{self.template.name} leaves out the chat's tools; give a --chat-template for them")

    def _require_all_of(self, chat: Chat, number: int, turn: str, counts: Counter[str]) -> None:
        """Templates drop the reasoning of earlier turns on purpose, as they do when the model is served."""
        message = chat.messages[number]
        is_earlier = any(later["role"] == "assistant" for later in chat.messages[number + 1 :])
        for what in [*_missing(message, turn), *["tool call"] * self._skips_a_call(chat, number)]:
            if what != "reasoning" or not is_earlier:
                raise ValueError(
                    f"{self.template.name} leaves out the {what} of turn {number + 1}; give a --chat-template that "
                    "has it, or remove it"
                )
            counts["earlier turns whose reasoning the template leaves out"] += 1

    def _skips_a_call(self, chat: Chat, number: int) -> bool:
        """Several calls may be of one function, so the names do not tell."""
        *before, message = chat.messages[: number + 1]
        if len(calls := message.get("tool_calls", ())) < 2:
            return False
        whole, *fewer = (
            self.template.render([*before, message | {"tool_calls": own}], chat.options)
            for own in (calls, calls[1:], calls[:-1])
        )
        return whole in fewer


def _has(text: str, part: str) -> bool:
    return part.strip()[-_SAMPLE:].strip() in text


def _missing(message: Message, turn: str) -> Iterator[str]:
    """Reasoning may also stand at the head of the content."""
    reasoning, closed, answer = message["content"].rpartition("</think>")
    if not _has(turn, answer):
        yield "text"
    if not all(_has(turn, call["function"]["name"]) for call in message.get("tool_calls", ())):
        yield "tool call"
    if not _has(turn, message.get(REASONING[0]) or (reasoning.replace("<think>", "") if closed else "")):
        yield "reasoning"
