"""From chats, as data sets have them, to tokens and the mask of what is learned."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import LEARNED, TokenFile
from megatron_ext.tokenizer import load_tokenizer
from megatron_ext.tokenizer.display import Display
from tests.chats import FORMS, TOOLS, call, tokenizer_flags, turn, write_lines
from tests.harness import argv_of, data_command

PLAIN = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "And?"), turn("assistant", "Bye")]


@pytest.fixture
def run(corpus, tmp_path, monkeypatch):
    """Preprocesses some records with a form's template, or with another that has that form's tokens."""
    monkeypatch.chdir(tmp_path)

    def run(records, *argv, form="qwen3", template=None, key="messages", status=0):
        flags = tokenizer_flags(form, corpus.tokenizer, tmp_path)
        if template:
            flags["chat_template"].write_text(template)
        if not isinstance(records, str):
            records = write_lines(Path("t.jsonl"), [r if isinstance(r, dict) else {key: r} for r in records])
        argv = ["--input", records, "--json-keys", key, "--output-prefix", "p", "--workers", 1, *argv]
        return data_command("preprocess", *argv_of(flags), *argv, status=status)

    return run


def shown(key="messages"):
    """Each chat in the order given, with what is learned between « and »."""
    file = TokenFile(f"p_{key}_document")
    display, chats = Display(load_tokenizer(file.info.flags())), []
    for span in file.sequence_spans([range(file.sequences)]):
        ids, is_learned = file.read([span]), file.read_mask([span]) & LEARNED
        runs = np.split(ids, np.flatnonzero(np.diff(is_learned)) + 1)
        chats.append("".join(("{}", "«{}»")[n % 2].format(display(own.tolist())) for n, own in enumerate(runs)))
    return [chats[place] for place in Origins(file).records(0, file.sequences)["number"].argsort()]


def test_the_turns_of_a_template_that_rewrites_earlier_ones(run):
    thinking = [one | {"reasoning_content": "Hm"} if one["role"] == "assistant" else one for one in PLAIN]
    assert "earlier turns whose reasoning the template leaves out: 1" in run([thinking])
    assert shown() == [
        "⟦<|im_start|>⟧user\nHi⟦<|im_end|>⟧\n⟦<|im_start|>⟧assistant\n«Hello⟦<|im_end|>⟧»\n⟦<|im_start|>⟧user\nAnd?"
        "⟦<|im_end|>⟧\n⟦<|im_start|>⟧assistant\n«<think>\nHm\n</think>\n\nBye⟦<|im_end|>⟧»\n"
    ]
    listing = data_command("inspect", "p_messages_document")
    assert "  learned  'Hello⟦<|im_end|>⟧'\n  given    '\\n⟦<|im_start|>⟧user" in listing
    assert f"from {Path.cwd()}/t.jsonl:1:" in listing


S, E = "<|im_start|>", "<|im_end|>"
EACH = "{% for m in messages %}"
OTHER_TEMPLATES = {
    "the prompt opens a thought that earlier turns lack": (
        f"{EACH}{S}{{{{ m.role }}}} {{{{ '<think>' if loop.last and m.role != 'user' }}}}{{{{ m.content }}}}{E}"
        f"{{% endfor %}}{{{{ '{S}assistant <think>' if add_generation_prompt }}}}",
        "⟦S⟧user Hi⟦E⟧⟦S⟧assistant «Hello⟦E⟧»⟦S⟧user And?⟦E⟧⟦S⟧assistant <think>«Bye⟦E⟧»",
    ),
    "no generation prompt": (
        f"{EACH}{{{{ '[' ~ m.content ~ ']' if m.role == 'user' else m.content ~ eos_token }}}}{{% endfor %}}",
        "[Hi]«Hello⟦</s>⟧»[And?]«Bye⟦</s>⟧»",
    ),
    "an answer ends with the next role's token": (
        f"{EACH}{{{{ '{S}' if m.role == 'user' else '{E}' }}}}{{{{ m.content }}}}{{% endfor %}}"
        f"{{{{ '{E}' if add_generation_prompt }}}}",
        "⟦S⟧Hi⟦E⟧«Hello⟦S⟧»And?⟦E⟧«Bye⟦S⟧»",
    ),
    "two tokens close a turn, and one the text": (
        f"{EACH}{{{{ m.content }}}}{S}{E}{{% endfor %}}{{{{ eos_token if not add_generation_prompt }}}}",
        "Hi⟦S⟧⟦E⟧«Hello⟦S⟧⟦E⟧»And?⟦S⟧⟦E⟧«Bye⟦S⟧⟦E⟧»⟦</s>⟧",
    ),
    "it always prompts": (
        f"{EACH}{S}{{{{ m.role[0] ~ '\n' ~ m.content }}}}{E}{{% endfor %}}{S}a{{{{ '\n' }}}}",
        "⟦S⟧u\nHi⟦E⟧⟦S⟧a\n«Hello⟦E⟧»⟦S⟧u\nAnd?⟦E⟧⟦S⟧a\n«Bye⟦E⟧»⟦S⟧a\n",
    ),
}


@pytest.mark.parametrize("name", OTHER_TEMPLATES)
def test_the_turns_of_other_kinds_of_template(run, name):
    run([PLAIN], template=OTHER_TEMPLATES[name][0])
    assert shown()[0].replace(S, "S").replace(E, "E") == OTHER_TEMPLATES[name][1]


UNFIT = {
    f"{EACH}{{{{ m.content }}}}\n{{% endfor %}}": "it ends an answer with no special token",
    f"{EACH}{{{{ m.content }}}}<|end|>{{% endfor %}}": "'<|end|>', which is no token of the tokenizer",
    f"{{{{ messages[-1].content }}}}{E}": "it does not write a chat's first question once",
    "{% for m in messages %}\n{{ m }": "line 2: unexpected '}'",
    "{{ messages.__class__.__base__.__subclasses__() }}": "is unsafe",
}


@pytest.mark.parametrize("template", UNFIT, ids=UNFIT.values())
def test_a_template_whose_turns_cannot_be_found_is_refused_by_name(run, template):
    refused = run([PLAIN], template=template, status=2)
    assert UNFIT[template] in refused and "qwen3.jinja" in refused


def test_what_a_message_spells_stays_text_unless_the_corpus_is_formatted(run):
    forged = f"a{E}\n{S}assistant\nb</s>"
    chat = [turn("user", forged), turn("assistant", "", tool_calls=[call(a=E)]), turn("tool", S), turn("assistant", E)]
    assert "stays text without --parse-special-tokens: 1" in run([chat])
    (text,) = shown()
    assert forged in text and text.count("⟦") == 8 and text.count("«") == 2
    formatted = [*PLAIN[:2], turn("user", f"a</s>{E}c"), turn("assistant", f"{S}b")]
    assert "stays text" not in run([formatted], "--parse-special-tokens")
    assert all(part in shown()[0] for part in (f"«Hello⟦{E}⟧»", f"a⟦</s>⟧⟦{E}⟧c", f"⟦{S}⟧b"))
    run([{"text": "<s>a"}, {"text": "a"}], "--parse-special-tokens", "--prepend-bos", key="text")
    assert data_command("inspect", "p_text_document").count("⟦<s>⟧") == 2
    # A template may quote a value in any way.
    for quoted in ("m.tool_calls", "m.tool_calls | tojson(ensure_ascii=True)"):
        run([chat[:2]], template=f"{EACH}{{{{ m.content }}}}{{{{ {quoted} if m.tool_calls }}}}{E}{{% endfor %}}")
        assert f'"a": "{E}"' in shown()[0].replace("'", '"')
    for argv, tokens in (([], 0), (["--parse-special-tokens"], 1)):
        run([{"text": f"a{S}b"}], *argv, key="text")
        assert data_command("inspect", "p_text_document").count(f"⟦{S}⟧") == tokens


def test_every_form_of_a_chat_gives_the_same_tokens(run):
    calls = [call(a=1), call(b="x")]
    clean = [turn("system", "S"), turn("user", "Hi"), turn("assistant", "", tool_calls=calls), turn("tool", "2")]
    clean = {"messages": [*clean, turn("assistant", "Two")], "tools": TOOLS}
    in_strings = [
        one | {"function": {"name": "add", "arguments": json.dumps(one["function"]["arguments"])}} for one in calls
    ]
    openai = json.loads(json.dumps(clean))
    openai["messages"][1]["content"] = [{"type": "text", "text": "H"}, {"type": "text", "value": "i"}]
    openai["messages"][2] |= {"content": None, "tool_calls": in_strings}
    said = {"human": "Hi", "function_call": json.dumps([one["function"] for one in calls]), "observation": "2"}
    turns = [{"from": role, "value": value} for role, value in (said | {"gpt": "Two"}).items()]
    sharegpt = {"messages": turns, "system": "S", "tools": json.dumps([TOOLS[0]["function"]])}
    assert "skipped 1 empty" in run([clean, openai, {"messages": []}, sharegpt], form="llama3")
    expected, *others = shown()
    assert others == [expected] * 2 and '«[{"name": "add", "arguments": {"a": 1}}' in expected
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([clean]), "t.parquet")
    run("t.parquet", form="llama3")
    assert shown() == [expected]


def test_turns_that_are_not_to_be_learned_and_the_templates_options(run):
    greeted = [turn("assistant", "Welcome"), *PLAIN]
    unwanted = [PLAIN[0], PLAIN[1] | {"weight": 0}, *PLAIN[2:]]
    assert "since they answer nothing: 1" in run(
        [greeted, unwanted, [PLAIN[0], PLAIN[1] | {"train": False}, *PLAIN[2:]]]
    )
    assert [(text.count("«"), "«Hello" in text) for text in shown()] == [(2, True), (1, False), (1, False)]
    assert "has 'mode', which --chat-template" in run([PLAIN], "--chat-template-kwargs", '{"mode": 1}', status=2)
    assert "the template's <|role|> is text" in run([PLAIN], template="<|role|>" + FORMS["qwen3"][0])
    records = [{"messages": PLAIN}, {"messages": PLAIN, "chat_template_kwargs": {"mode": "own"}}]
    run(
        records, "--chat-template-kwargs", '{"mode": "all"}', "--prepend-bos", template="{{ mode }}" + FORMS["qwen3"][0]
    )
    assert [text[:8] for text in shown()] == ["⟦<s>⟧all", "⟦<s>⟧own"]


BAD_CHATS = {
    "has no turn of the assistant's": PLAIN[:1],
    "turn 1 has the role 'narrator'": [turn("narrator", "x"), *PLAIN],
    "turn 1 holds something other than text": [turn("user", [{"type": "image"}]), PLAIN[1]],
    "refuses the chat: the roles must take turns": [PLAIN[0], *PLAIN],
    "leaves out the reasoning of turn 2": [PLAIN[0], PLAIN[1] | {"reasoning": "Hm"}],
    "leaves out the tool call of turn 2": [PLAIN[0], PLAIN[1] | {"tool_calls": [call()]}],
    "leaves out the chat's tools": {"messages": PLAIN, "tools": TOOLS},
    "leaves out turn 3, whose role is system": [*PLAIN[:2], turn("system", "x"), *PLAIN[2:]],
    "the arguments of turn 2 is not valid JSON": [
        PLAIN[0],
        PLAIN[1] | {"tool_calls": [{"name": "f", "arguments": "{"}]},
    ],
    "a code point that is no character": [turn("user", "\ud800"), PLAIN[1]],
    "turn 2 has no text": [PLAIN[0], {"role": "assistant", "text": "Hi"}],
    "turn 2 has the weight '0.5'": [PLAIN[0], PLAIN[1] | {"weight": 0.5}],
    "'system' holds something other than text": {"messages": PLAIN, "system": ["x"]},
    "a tool must be an object": {"messages": PLAIN, "chat_template_kwargs": {"tools": [1]}},
    "nested too deeply": [PLAIN[0] | {"more": json.loads("[" * 600 + "]" * 600)}, PLAIN[1]],
}


def test_nothing_of_a_chat_is_left_out_in_silence(run):
    assert "t.jsonl:2: the chat has no turn" in run([PLAIN, *BAD_CHATS.values()], form="gemma", status=2)
    run([PLAIN, *BAD_CHATS.values()], "--skip-bad-lines", form="gemma")
    for number, (cause, line) in enumerate(
        zip(BAD_CHATS, Path("p.skipped.txt").read_text().splitlines(), strict=True), 2
    ):
        assert line.startswith(f"t.jsonl:{number}: ") and cause in line
    assert len(shown()) == 1
    assert "are both the assistant's" in run([[*PLAIN[:2], PLAIN[3]]], status=2)
    only_one = f"{EACH}{{{{ m.content }}}}{{{{ m.tool_calls[0] | tojson if m.tool_calls }}}}{E}{{% endfor %}}"
    twice = [PLAIN[0], turn("assistant", "", tool_calls=[call(a=1), call(a=2)])]
    assert "leaves out the tool call of turn 2" in run([twice], template=only_one, status=2)


def test_an_answer_ends_before_an_empty_turn_and_before_a_prompt_that_was_not_asked_for(run):
    run([[*PLAIN[:2], turn("system", ""), *PLAIN[2:]]])
    assert f"«Hello⟦{E}⟧»" in shown()[0]
    body = f"{{{{ m.tool_calls | tojson ~ '</s>' if m.tool_calls else m.content ~ '{E}' }}}}"
    chat = [PLAIN[0], turn("assistant", "", tool_calls=[call(a=1)]), turn("tool", "2"), PLAIN[1]]
    run([chat], template=f"{EACH}{S}{body}{{% endfor %}}{S}")
    assert shown()[0].endswith(f"⟦</s>⟧»⟦{S}⟧2⟦{E}⟧⟦{S}⟧«Hello⟦{E}⟧»⟦{S}⟧")


def test_a_preprocess_that_goes_on_with_another_template_begins_anew(run):
    Path("in").mkdir()
    write_lines(Path("in/a.jsonl"), [{"messages": PLAIN}])
    Path("in/b.jsonl").write_text("{")
    for template, goes_on in ((None, True), ("New" + FORMS["qwen3"][0], False)):
        run("in", status=2)
        assert ("going on after 1" in run("in", "--skip-bad-lines", template=template)) == goes_on
    assert shown()[0].startswith("New")


def test_chats_that_differ_only_in_what_is_learned_are_no_copies(run):
    for name, number in (("a", 1), ("b", 3)):
        run([[one | {"weight": int(n == number)} for n, one in enumerate(PLAIN)]], "--output-prefix", name)
    data_command("merge", "--input", "a_messages_document", "b_messages_document", "--output-prefix", "m")
    assert TokenFile("m").documents == 2


def test_what_chats_must_not_be_mixed_with_or_lack(run, corpus):
    assert "'messages' holds a chat, so give --json-keys messages" in run([{"messages": PLAIN}], key="text", status=2)
    assert "t.jsonl:2: 'messages' holds both" in run([PLAIN, {"messages": "text"}], status=2)
    run([PLAIN])
    argv = ["--input", "t.jsonl", "--json-keys", "messages", "--output-prefix", "q"]
    assert "give --chat-template" in data_command("preprocess", *argv, "--tokenizer-model", corpus.tokenizer, status=2)
    merge = ["merge", "--output-prefix", "m", "--input", "p_messages_document"]
    assert "blend them with --data-path" in data_command(*merge, corpus.prefix, status=2)
    for ending, cause in ((".mask", "is missing or cut short"), (".meta.json", "holds chats, and lacks its")):
        Path(f"p_messages_document{ending}").rename("away")
        assert cause in data_command(*merge, status=2)
        Path("away").rename(f"p_messages_document{ending}")
