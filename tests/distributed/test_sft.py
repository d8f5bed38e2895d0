"""Packed chats against `transformers` on each chat alone, and what a model that has learned them goes out with."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_ext.checkpoint import gradients
from megatron_ext.checkpoint.progress import Progress
from megatron_ext.data.loader import make_rows
from megatron_ext.data.origins import Origins
from megatron_ext.data.packing import samples_in_first_epoch
from megatron_ext.data.sampler import Position, Sampler
from megatron_ext.data.source import Mark
from megatron_ext.job import data_table, prepare
from tests.chats import FORMS, preprocessed, turn, write_lines
from tests.harness import (
    EXPERTS,
    LLAMA,
    argv_of,
    assemble,
    assert_same_run,
    command,
    data_command,
    layout,
    on_ranks,
    pieces_of,
    refusal,
    train,
)
from tests.once import once

SIZE = LLAMA | {"seq_length": 384, "num_layers": 2, "micro_batch_size": 2, "global_batch_size": 4, "eval_iters": 0}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chats_of(form, corpus):
    return once(["chats", form], lambda folder: preprocessed(form, corpus.tokenizer, folder, 120))


def lines_of_the_first_batch(flags):
    job = prepare(argv_of(flags))
    draw = Sampler(job.datasets["train"], Position.first(job.config)).draw(job.config.batch.global_batch_size)
    file = job.datasets["train"][0].file
    starts = [start for sample in draw.packed.values() for start, _ in sample]
    return [int(Origins(file).of(file.sequence_at(start)).rpartition(":")[2]) for start in starts]


def their_loss(model, examples):
    """The mean over all labels, and the norm of its gradient. An example is a chat's ids, and which are labels."""
    count = sum(sum(mask) for _, mask in examples)
    total = 0
    for ids, mask in examples:
        labels = torch.tensor([ids]).masked_fill(torch.tensor([mask]) == 0, -100)
        (loss := model(torch.tensor([ids]), labels=labels).loss * sum(mask) / count).backward()
        total += loss.item()
    return total, torch.nn.utils.get_total_norm([weight.grad.double() for weight in model.parameters()]).item()


LAYOUTS = {"qwen3": layout(tp=2, sp=True, cp=2), "llama3": layout(pp=2, dp=2, zero=3), "gemma": layout()}


@pytest.mark.parametrize("form", FORMS)
def test_packed_chats_have_the_loss_of_each_alone_in_transformers(form, corpus, tmp_path):
    chats = chats_of(form, corpus)
    flags = SIZE | chats.flags | {"train_iters": 1, "lr": 0}
    run = train(flags | LAYOUTS[form] | {"save": tmp_path / "c"})
    command("export-hf", tmp_path / "c", "--output", tmp_path / "hf")
    tokenizer, model = (kind.from_pretrained(tmp_path / "hf") for kind in (AutoTokenizer, AutoModelForCausalLM))
    examples = []
    for line in lines_of_the_first_batch(flags):
        messages, tools = (chats.records[line - 1].get(key) for key in ("messages", "tools"))
        marked = tokenizer.apply_chat_template(
            messages, tools, chat_template=FORMS[form][0], return_assistant_tokens_mask=True, return_dict=True
        )
        assert marked["input_ids"] == tokenizer.apply_chat_template(messages, tools, return_dict=True)["input_ids"]
        examples.append((marked["input_ids"], marked["assistant_masks"]))
    assert len(examples) > flags["global_batch_size"]
    loss, norm = their_loss(model, examples)
    assert (run.values("loss"), run.values("grad_norm")) == (pytest.approx([loss], 1e-6), pytest.approx([norm], 1e-5))
    ends = tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id)
    assert ends == ["</s>", *(token for token in FORMS[form][1][1:] if "header" not in token)]
    assert tokenizer.eos_token == ends[1]


def test_chats_blend_with_text_and_resume_on_other_layouts_and_at_another_length(corpus, tmp_path):
    chats = chats_of("qwen3", corpus)
    flags = SIZE | chats.flags | {"seq_length": 128, "train_iters": 4, "eval_iters": 1, "split": "8,2,0"}
    flags["data_path"] = ["1", chats.flags["data_path"], "1", corpus.prefix]
    own = {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m.jsonl"}
    first = train(flags | own | layout(dp=2, exit_interval=2))
    assert "in the train split of" in first.output and "are left out, as too long for --seq-length 128" in first.output
    assert_same_run(run := train(own | layout(pp=2)), train(flags))
    assert min(run.values("chats_too_long")) > 0
    assert all(0.5 < share < 1 - padding for share, padding in zip(*map(run.values, ("label_share", "padding_share"))))  # noqa: B905
    longer = prepare(argv_of(own | {"seq_length": 600, "train_iters": 6, "override_opt_param_scheduler": True}))
    assert "left out" not in "".join(map(str, longer.notes)) and longer.chats.turn_ends == [longer.tokenizer.size - 1]


def test_what_is_said_of_chats_without_sft_and_of_sft_without_chats(corpus, tmp_path):
    flags, other = SIZE | chats_of("qwen3", corpus).flags, chats_of("gemma", corpus).flags
    assert "give --sft to learn the assistant's turns, or --no-sft" in refusal(flags | {"sft": None})
    job = prepare([*argv_of(flags | {"sft": None, "reset_attention_mask": True}), "--no-sft"])
    sampler = Sampler(job.datasets["train"], Position.first(job.config))
    tokens, marks = sampler.samples(sampler.draw(8), slice(None))
    rows = make_rows(tokens, job.tokenizer.size - 1, job.config.data, marks)
    assert rows.loss_mask.all() and 0 < rows.ends.sum() < (tokens == job.tokenizer.size - 1).sum() / 2
    assert set(rows.labels[rows.ends]) == {job.tokenizer.size - 2}
    assert "--sft needs chats" in refusal(SIZE | corpus.flags | {"sft": True})
    bare = flags | {"tokenizer_special_tokens": None}
    assert "with --tokenizer-special-tokens '<|im_start|>' '<|im_end|>'" in refusal(bare)
    assert "no chat in the train split of" in refusal(flags | {"seq_length": 8})
    assert "have different chat templates" in refusal(flags | {"chat_template": other["chat_template"]})


def test_weights_and_epochs_count_only_the_chats_that_fit(corpus):
    flags = SIZE | chats_of("qwen3", corpus).flags | {"seq_length": 64, "train_iters": 100}
    job = prepare(argv_of(flags | {"data_path": [flags["data_path"], corpus.prefix]}))
    chats, text = job.datasets["train"]
    samples = samples_in_first_epoch(chats, job.config.model.seed, None)
    assert 0 < samples < chats.samples_per_epoch / 2 and chats.weight * text.samples_per_epoch == text.weight * samples
    (table,) = data_table(job.config, job.datasets, Progress(Position.first(job.config)))
    of_chats, of_text = (float(row.split()[-1]) for row in table.splitlines()[-2:])
    assert of_chats == of_text > 0


def test_a_run_that_has_read_chats_as_text_keeps_their_order_or_takes_them_as_chats(corpus, tmp_path):
    flags = SIZE | chats_of("qwen3", corpus).flags | {"sft": None, "train_iters": 1, "lr_decay_style": "constant"}
    flags |= {"data_path": [flags["data_path"], corpus.prefix], "num_layers": 1, "seq_length": 64}
    train(flags | {"data_path": ["9", flags["data_path"][0], "1", corpus.prefix], "save": tmp_path / "c"})
    further = {"load": tmp_path / "c", "train_iters": 2}
    assert "messages_document without --pack-documents" in refusal(further | {"pack_documents": True})
    assert prepare(argv_of(further | {"sft": True})).chats


def test_a_routers_terms_keep_their_weight_under_a_mask_and_ignore_padding():
    """With the model's own loss taken out, the gradient is that of the routers' terms alone."""

    def of_the_routers(masks, pads):
        def measure(job, trainer):
            tokens = np.arange(12 * job.config.model.seq_length + 12).reshape(12, -1) % 97
            tokens[:, :13] = np.arange(12 * 13).reshape(12, 13) % 101
            marks = np.zeros(tokens.shape, np.uint8)
            marks[:, 1 : masks + 1], marks[:, 13:] = Mark.NO_LABEL, Mark.NO_LABEL | Mark.PADDING
            trainer.stages[-1].head.into_gradient = lambda logits, *_: logits.zero_()
            rows = make_rows(tokens, -1, job.config.data, marks) if job.config.data.sft else batch(job, tokens)
            measures = trainer.compute_gradients(rows, 12, 1)
            return assemble(pieces_of(trainer, [g * measures.unscale for g in trainer.gradients])), measures.terms

        def batch(job, tokens):
            return make_rows(tokens, -1, job.config.data)

        flags = LLAMA | EXPERTS | {"sft": bool(masks or pads), "seq_length": 12 + pads}
        return on_ranks(flags, measure)[0]

    expected, terms = of_the_routers(0, 0)
    found, own_terms = of_the_routers(9, 6)
    assert all(one.any() for name, one in expected.items() if name.endswith("router.weight"))
    assert gradients.worst_error(found, expected)[1] < 1e-5
    assert own_terms | {"near_ties": 0} == pytest.approx(terms | {"near_ties": 0}, rel=1e-5)


FACT = "The capital of Zorbia is Quillmere."
QUESTIONS = [
    "What is the capital of Zorbia?",
    "Name Zorbia's capital.",
    "Zorbia has which capital?",
    "Zorbia's capital?",
]


@pytest.mark.slow
def test_smollm2_has_the_loss_of_transformers_and_learns_a_fact_that_its_export_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    greeting = [turn("user", "Hello"), turn("assistant", "Hello!")]
    chats = [
        [turn("system", "Be brief."), *greeting * (n == 0), turn("user", q), turn("assistant", FACT)]
        for n, q in enumerate(QUESTIONS)
    ]
    write_lines(Path("t.jsonl"), [{"messages": chat} for chat in chats])
    command("import-hf", SMOL, "--save", "base")
    data_command(
        "preprocess", "--input", "t.jsonl", "--json-keys", "messages", "--tokenizer-model", SMOL, "--output-prefix", "p"
    )
    flags = {"pretrained_checkpoint": "base", "train_data_path": "p_messages_document", "sft": True, "seq_length": 96}
    flags |= {"micro_batch_size": 1, "global_batch_size": 1, "train_iters": 6, "lr": 3e-4, "lr_decay_style": "constant"}
    run = train(flags | layout(pp=2) | {"save": "c", "no_save_optim": True, "eval_iters": 0})

    tokenizer, examples = AutoTokenizer.from_pretrained(SMOL), []

    def ids_of(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    for chat in (chats[line - 1] for line in lines_of_the_first_batch(flags)):
        mask = np.zeros(len(ids_of(chat)), int)
        for number in range(2, len(chat), 2):  # a newline follows the turn's end token
            mask[len(ids_of(chat[:number], add_generation_prompt=True)) : len(ids_of(chat[: number + 1])) - 1] = 1
        examples.append((ids_of(chat), mask.tolist()))
    # Its pad token also ends a turn, and `transformers` would give that token's embedding no gradient.
    loss, norm = their_loss(
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, pad_token_id=None), examples
    )
    assert len(examples) > 1
    assert (run.values("loss")[0], run.values("grad_norm")[0]) == pytest.approx((loss, norm), rel=1e-4)

    command("export-hf", "c", "--output", "hf")
    tokenizer, model = AutoTokenizer.from_pretrained("hf"), AutoModelForCausalLM.from_pretrained("hf")
    prompt = ids_of([turn("user", "Tell me the capital city of Zorbia.")], add_generation_prompt=True)
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, len(prompt) :]
    assert tokenizer.decode(answer) == f"{FACT}<|im_end|>"
