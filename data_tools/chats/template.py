"""A chat template, run as `transformers` runs it, so that a server will write the same prompts."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from data_tools.chats.messages import Message
from megatron_ext.common.errors import InputError


class _Generation(Extension):
    """Some templates mark the assistant's text with this tag. They disagree on its ends, so only its body is taken."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    def __init__(self, source: str, name: str, tokens: Mapping[str, str], today: date) -> None:
        """`tokens` are the tokenizer's, by their roles."""
        self.name, self.eos_token = name, tokens["eos_token"]
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": today.strftime}
        self._defaults = {"tools": None, "documents": None, **tokens}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{name}, line {error.lineno}: {error.message}; mend it") from None

    def render(self, messages: Sequence[Message], options: Mapping[str, Any], prompts: bool = False) -> str:
        """With `prompts`, it ends with what asks for the assistant's turn."""
        try:
            return self._template.render(
                {**self._defaults, **options, "messages": messages, "add_generation_prompt": prompts}
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"{self.name} refuses the chat: {error}") from None
