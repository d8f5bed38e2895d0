"""Made-up chats, and templates in the forms of some model families.

A template marks what is to be learned with `generation` tags, for `transformers`. Our side gets it without them.
"""

import json
import random
import re
from types import SimpleNamespace

from tests.harness import data_command

# It thinks only after the last question, where an empty thought is written out too. Results of tools share one turn.
QWEN3 = """
{%- set found = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set found.question = messages.index(m) %}{% endfor %}
{%- if tools %}<|im_start|>system{{ '\\n' }}Tools: {{ tools | tojson }}<|im_end|>{{ '\\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}<|im_start|>assistant{{ '\\n' }}
    {%- generation %}
    {%- if loop.index0 > found.question and (loop.last or m.reasoning_content) %}
      {{- '<think>\\n' ~ (m.reasoning_content or '') ~ '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
    <|im_end|>{% endgeneration %}{{ '\\n' }}
  {%- elif m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}{{ '\\n' }}<result>{{ m.content }}</result>
    {%- if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>{{ '\\n' }}{% endif %}
  {%- else %}<|im_start|>{{ m.role ~ '\\n' ~ m.content }}<|im_end|>{{ '\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""
# It trims, makes up a system turn, quotes a tool's result, and ends a call with a token of its own.
LLAMA3 = """
{%- macro head(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro %}
{{- bos_token ~ head('system') }}Today: {{ strftime_now('%Y') }} {{ tools | tojson if tools }}
{{- messages[0].content | trim if messages[0].role == 'system' }}<|eot_id|>
{%- for m in messages if m.role != 'system' %}
  {{- head('ipython' if m.role == 'tool' else m.role) }}
  {%- if m.tool_calls %}{% generation %}{{ m.tool_calls | map(attribute='function') | list | tojson -}}
    <|eom_id|>{% endgeneration %}
  {%- elif m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot_id|>{% endgeneration %}
  {%- else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot_id|>
  {%- endif %}
{%- endfor %}
{{- head('assistant') if add_generation_prompt }}"""
# The system's text goes into the first question, and the assistant is the model.
GEMMA = """
{%- set system = messages[0].content ~ '\\n\\n' if messages[0].role == 'system' else '' %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('the roles must take turns') }}{% endif %}
  {%- if m.role == 'user' %}<start_of_turn>user{{ '\\n' ~ (system if loop.first else '') ~ m.content | trim -}}
    <end_of_turn>
  {%- else %}<start_of_turn>model{{ '\\n' }}{% generation %}{{ m.content | trim }}<end_of_turn>{% endgeneration %}
  {%- endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"""
FORMS = {
    "qwen3": (QWEN3, ["<|im_start|>", "<|im_end|>"]),
    "llama3": (LLAMA3, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]),
    "gemma": (GEMMA, ["<start_of_turn>", "<end_of_turn>"]),
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "int"}}}]
_WORDS = [
    "the",
    "a",
    "value",
    "of",
    "each",
    "object",
    "is",
    "not",
    "none",
    "if",
    "called",
    "with",
    "two",
    "names",
    "returns",
    "list",
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


def made_up(form, count):
    """Records with one to three rounds. They have all that the form can write."""
    chance, records = random.Random(0), []

    def words():
        return " ".join(chance.choices(_WORDS, k=chance.randint(1, 6))) + chance.choice(["", "\n", "."])

    for number in range(count):
        record = {"messages": [turn("system", words())] * (number % 3 == 0)}
        for _ in range(chance.randint(1, 3)):
            record["messages"].append(turn("user", f"{chance.random():.3f} {words()}"))
            if form != "gemma" and chance.random() < 0.15:
                record["tools"] = TOOLS
                record["messages"] += [turn("assistant", "", tool_calls=[call(a=1), call(a=2)])]
                record["messages"] += [turn("tool", words()), turn("tool", words())]
            reasoning = {"reasoning_content": words()} if form == "qwen3" and chance.random() < 0.5 else {}
            record["messages"].append(turn("assistant", words(), **reasoning))
        records.append(record)
    return records


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tokenizer_flags(form, tokenizer, folder):
    template, special = FORMS[form]
    (file := folder / f"{form}.jinja").write_text(re.sub(r"{%(-?) (end)?generation %}", r"{%\1 set _ = 0 %}", template))
    return {"tokenizer_model": tokenizer, "tokenizer_special_tokens": special, "chat_template": file}


def preprocessed(form, tokenizer, folder, count):
    flags, records = tokenizer_flags(form, tokenizer, folder), made_up(form, count)
    argv = ["--tokenizer-model", tokenizer, "--chat-template", flags["chat_template"], "--workers", 1]
    argv += ["--tokenizer-special-tokens", *flags["tokenizer_special_tokens"], "--json-keys", "messages"]
    lines = write_lines(folder / f"{form}.jsonl", records)
    data_command("preprocess", "--input", lines, *argv, "--output-prefix", folder / form)
    data = {"mock_data": None, "vocab_size": None, "data_path": str(folder / f"{form}_messages_document")}
    return SimpleNamespace(records=records, flags=flags | data | {"sft": True, "split": "1,0,0"})
