"""A chat's tokens and its mask. Only the template can write a special token: what a message spells stays text."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from datetime import date
from itertools import pairwise
from typing import Any

import numpy as np

from data_tools.chats.messages import Chat
from data_tools.chats.template import Template
from data_tools.chats.turns import PIN, Turns, any_of
from megatron_ext.common.errors import InputError
from megatron_ext.data.token_file import BEGINS_CHAT, LEARNED, Chats
from megatron_ext.tokenizer import Tokenizer
from megatron_ext.tokenizer.hugging_face import NOT_TEXT
from megatron_ext.tokenizer.loading import as_hugging_face
from megatron_ext.tokenizer.templates import DEFAULT

# It breaks a token's spelling while the template runs. No text has it, and no way of quoting changes it.
_BREAK = hashlib.sha256(b"the break in a special token").hexdigest()[:20]
_RESERVED = re.compile(f"[{PIN}\ud800-\udfff]|{NOT_TEXT}")
_FOR_TOOLS = "tool_use"
_SPELLED = "chats that spell a special token, which stays text without --parse-special-tokens"


class ChatEncoder:
    def __init__(
        self, tokenizer: Tokenizer, file: str, options: Mapping[str, Any], today: date, parses_special: bool
    ) -> None:
        """`file` is --chat-template, and `options` are the template's for every chat."""
        self._tokenizer = own = as_hugging_face(tokenizer, "a chat")
        if DEFAULT not in own.chat_templates:
            raise InputError("the input holds chats, and the tokenizer has no chat template; give --chat-template FILE")
        name = f"--chat-template {file}" if file else "the tokenizer's chat template"
        if unread := [key for key in options if not any(key in source for source in own.chat_templates.values())]:
            raise InputError(f"--chat-template-kwargs has {unread[0]!r}, which {name} never reads; check its spelling")
        added, self._options = [own.spelling(id) for id in own.added_tokens()], options
        self._turns = {
            use: Turns(Template(source, name, own.named_tokens(), today), added, options)
            for use, source in own.chat_templates.items()
            if use in (DEFAULT, _FOR_TOOLS)
        }
        special = set(own.special_tokens())
        markup = special.union(*(turns.form.markup for turns in self._turns.values()))
        ends = list(dict.fromkeys(end for use in sorted(self._turns) for end in self._turns[use].form.ends))
        turn_ends = [own.id_of("the end of a turn", end) for end in ends]
        self.stored = Chats(own.chat_templates[DEFAULT], turn_ends, own.named_tokens()["eos_token"])
        # Of a token that is not marked as special, the assistant may make use, as of </think>. Where the messages mean
        # their tokens, a question's end token is broken only so that it is not taken for the end of the answer before.
        self._parses_special = parses_special
        self._in_answers, self._in_others = (
            re.compile(f"(?={any_of(spellings).pattern})(.)", re.DOTALL)
            for spellings in (((), ends) if parses_special else (special.union(ends), markup.union(ends)))
        )
        self._markup = re.compile(f"(?:{any_of(markup.union(ends)).pattern})(?!{_BREAK})")
        self._encoder = own.hiding(markup.union(ends))
        self._encoder.post_processor = None  # which would add a start token, and trim the offsets

    def encode(self, chat: Chat, counts: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
        """Raises a ValueError that says what is wrong. `counts` gets what the user should know of."""
        answers, others = self._in_answers, self._in_others
        try:
            messages = [_broken(one, answers if one["role"] == "assistant" else others) for one in chat.messages]
            options = _broken(chat.options, others)
        except RecursionError:
            raise ValueError("the chat is nested too deeply") from None
        turns = self._turns[_FOR_TOOLS if "tools" in options and _FOR_TOOLS in self._turns else DEFAULT]
        text, spans = turns.find(Chat(messages, {**self._options, **options}), own := Counter[str]())
        for spelled in turns.form.spelled:
            own[f"chats in which the template's {spelled} is text, since --tokenizer-special-tokens lacks it"] = 1
        counts += own + Counter({_SPELLED: int(_BREAK in text and not self._parses_special)})
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        pieces = [self._for_encoder(text[start:end]) for start, end in pairwise(edges)]
        encoding = self._encoder.encode("".join(pieces), add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).T
        mask = np.zeros(len(starts), np.uint8)
        # A token that lies across the end of the prompt is learned.
        for start, end in np.cumsum(list(map(len, pieces)))[:-1].reshape(-1, 2):
            mask[(ends > start) & (starts < end)] = LEARNED
        mask[0] = BEGINS_CHAT
        return np.array(encoding.ids), mask

    def _for_encoder(self, text: str) -> str:
        text = text.replace(_BREAK, "") if self._parses_special else text
        return self._markup.sub(lambda token: self._tokenizer.hidden_name(token[0]), text).replace(_BREAK, "")


def _broken(value: Any, spellings: re.Pattern[str]) -> Any:
    """`spellings` matches the first character of each."""
    if isinstance(value, dict):
        return {_broken(key, spellings): _broken(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_broken(item, spellings) for item in value]
    if not isinstance(value, str):
        return value
    if _RESERVED.search(value):
        raise ValueError("the chat holds a code point that is no character; remove it")
    return spellings.sub(rf"\g<1>{_BREAK}", value)
