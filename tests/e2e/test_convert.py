"""The token files of other tools, written here from the descriptions of their formats."""

import csv
import gzip
import os
import struct
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pytest

import data_tools.__main__
from data_tools import foreign, foreign_files
from megatron_ext.config import schema
from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import TokenFile
from megatron_ext.tokenizer import NullTokenizer, load_tokenizer

END, LLAMA_START, LLAMA_END = 50_256, 128_000, 128_001
GPT2, LLAMA = f"--vocab-size {END}", f"--vocab-size 128255 --eod-token {LLAMA_END}"
TEXTS = [[5, 6, 7], [40_000], [*range(100, 200)], [8, 0, 9]]


def ended(end=END, texts=TEXTS):
    return [[*text, end] for text in texts]


def packed(documents, width=2):
    return np.array([*chain(*documents)], f"<u{width}").tobytes()


def datatrove(name, documents, width=2, tokenizer="gpt2"):
    Path(name).parent.mkdir(exist_ok=True)
    ends = np.cumsum([len(document) for document in documents], dtype="<u8")
    Path(name).write_bytes(packed(documents, width))
    Path(f"{name}.index").write_bytes(ends.tobytes())
    Path(f"{name}.metadata").write_text(f"{tokenizer}|{width}\n{ends[-1]}\n1 kT")


def dolma(stem, documents, width=2):
    Path(f"{stem}.npy").write_bytes(packed(documents, width))
    with gzip.open(f"{stem}.csv.gz", "wt", newline="") as file:
        for n, span in enumerate(pairwise(np.cumsum([0, *map(len, documents)]))):
            csv.writer(file).writerow([*span, 'an "id",\nin two lines', f"raw,{n % 2}.jsonl", 10 * n + 1])


def llm_c(name, tokens, width=2):
    header = struct.pack("<3i", *{2: (20240520, 1), 4: (20240801, 7)}[width], len(tokens))
    Path(name).write_bytes(header.ljust(1024, b"\0") + packed([tokens], width))


def marked(mark=END, texts=TEXTS):
    return [token for text in texts for token in (mark, *text)]


def written():
    file = TokenFile("out/p")
    tokens = file.read([(0, file.tokens)]).tolist()
    return [tokens[start:end] for start, end in pairwise(map(file.document_offset, range(file.documents + 1)))]


def origins(*paths, format=None):
    shards = [foreign_files.open_shard(path, format, None) for path in paths]
    batches = [batch.origins for batch in foreign.Reader(NullTokenizer(END), False).documents(shards)]
    return [(names[file], line) for names, files, lines in batches for file, line in zip(files, lines, strict=True)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


@pytest.fixture
def convert(capsys):
    def convert(flags, status=0):
        found = data_tools.__main__.main(
            ["convert", "--input", "in", "--output-prefix", "out/p", "--no-shuffle", *flags.split()]
        )
        output = "".join(capsys.readouterr())
        assert found == status, output
        assert not status or not list(Path("out").glob("*"))
        return output

    return convert


@pytest.mark.parametrize(("width", "flags", "end"), [(2, GPT2, END), (4, GPT2, END), (4, LLAMA, LLAMA_END)])
@pytest.mark.parametrize("write", [lambda stem, *rest: datatrove(f"{stem}.ds", *rest), dolma])
def test_an_index_gives_the_documents_and_the_width(convert, write, width, flags, end):
    documents = [*ended(end), [3, end, 4, end]]
    write("in/9", documents[:2], width)
    write("in/10", documents[2:], width)
    assert "note" not in convert(flags)
    assert written() == documents
    assert sorted(os.listdir("out")) == ["p.bin", "p.idx", "p.meta.json", "p.origins"]
    assert TokenFile("out/p").info.eod == end


@pytest.mark.parametrize("write", [lambda documents: datatrove("in/a.ds", documents), lambda d: dolma("in/a", d)])
def test_the_result_is_what_preprocess_writes(convert, corpus, write):
    theirs = TokenFile(str(corpus.prefix))
    documents = np.split(theirs.read([(0, theirs.tokens)]), theirs.lengths(0, theirs.sequences).cumsum()[:-1])
    write([documents[place] for place in Origins(theirs).records(0, theirs.sequences)["number"].argsort()])
    convert(f"--tokenizer-model {corpus.tokenizer} --shuffle")
    first = Origins(ours := TokenFile("out/p")).records(0, ours.sequences)["number"].argmin()
    assert Origins(ours).of(first) in (f"{Path.cwd()}/in/a.ds:1", "raw,0.jsonl:1")
    for ending in (".bin", ".idx", ".meta.json"):
        assert Path(f"out/p{ending}").read_bytes() == Path(theirs.prefix + ending).read_bytes()


def test_a_tokenizers_start_token_is_recorded_or_replaced(convert, corpus):
    tokenizer = load_tokenizer(schema.TokenizerFlags(tokenizer_model=str(corpus.tokenizer)))
    bos, texts, flags = tokenizer.own_bos(), [[50, 51], [52]], f"--tokenizer-model {corpus.tokenizer}"
    dolma("in/a", [[bos, *text, tokenizer.eod] for text in texts])
    convert(flags)
    assert TokenFile("out/p").info.bos == bos
    llm_c("a.bin", marked(bos, texts))
    convert(f"{flags} --input a.bin")
    assert (written(), TokenFile("out/p").info.bos) == (ended(tokenizer.eod, texts), None)


def test_missing_end_tokens_are_added_and_empty_documents_counted(convert):
    datatrove("in/a.ds", [[], *TEXTS[:2], [], *ended()[2:]])
    output = convert(GPT2)
    assert written() == ended()
    assert "to 2 documents that had none" in output
    assert "skipped 2 documents" in output


@pytest.mark.parametrize(("width", "flags", "mark", "end"), [(2, GPT2, END, END), (4, LLAMA, LLAMA_START, LLAMA_END)])
@pytest.mark.parametrize("size", [1, 4, 5, 50, 1000])
def test_llm_c_has_its_mark_first_and_cuts_shards_anywhere(convert, width, flags, mark, end, size):
    texts = [text[:12] for text in TEXTS]
    tokens = marked(mark, texts)
    for number, start in enumerate(range(0, len(tokens), size)):
        llm_c(f"in/web_train_{number}.bin", tokens[start : start + size], width)
    output = convert(flags)
    assert written() == ended(end, texts)
    assert ("became" in output, "added" in output) == (mark != end, False)


def test_no_document_is_joined_over_a_missing_shard(convert):
    llm_c("in/web_1.bin", [1, 2, END, 3])
    llm_c("in/web_3.bin", [4, END, 5])
    assert "skip before in/web_3.bin" in convert(GPT2)
    assert written() == ended(END, [[1, 2], [3], [4], [5]])


def test_nanogpt_with_and_without_end_tokens(convert):
    Path("in/train.bin").write_bytes(packed(ended()))
    for vocabulary in (GPT2, f"--vocab-size 50304 --eod-token {END}"):
        convert(f"--format nanogpt {vocabulary}")
        assert written() == ended()
    Path("in/train.bin").write_bytes(packed([range(65)]))
    assert "--split cannot divide" in convert("--format nanogpt --vocab-size 65")
    assert written() == [[*range(66)]]


@pytest.mark.parametrize("batch", [1, 3, 7, 40])
def test_long_documents_are_cut_alike_for_any_batch(convert, monkeypatch, batch):
    monkeypatch.setattr(foreign, "BATCH", batch)
    monkeypatch.setattr(foreign, "LONGEST", 40)
    monkeypatch.setattr(foreign_files, "_ROWS", 3)
    datatrove("in/a.ds", ended())
    dolma("in/a", ended())
    Path("in/a.bin").write_bytes(packed(ended()))
    pieces = [*TEXTS[:2], TEXTS[2][:40], TEXTS[2][40:80], TEXTS[2][80:], TEXTS[3]]
    for format in ("datatrove", "dolma", "nanogpt"):
        assert "made 2 cuts" in convert(f"--format {format} {GPT2}")
        assert written() == ended(END, pieces)
    numbers = [1, 2, 3, 3, 3, 4]
    assert origins("in/a.ds") == [("in/a.ds", n) for n in numbers]
    assert origins("in/a.bin", format="nanogpt") == [("in/a.bin", n) for n in numbers]
    assert origins("in/a.npy") == [(f"raw,{(n - 1) % 2}.jsonl", 10 * n - 9) for n in numbers]


def test_a_document_comes_from_the_shard_in_which_it_begins():
    llm_c("0.bin", [END, 1, END, 2])
    llm_c("1.bin", [3, END, 4, END, 5])
    assert origins("0.bin", "1.bin") == [("0.bin", 1), ("0.bin", 2), ("1.bin", 1), ("1.bin", 2)]


def test_a_width_that_no_file_records_is_asked_for_and_checked(convert):
    Path("in/a.npy").write_bytes(packed(ended(), 4))
    assert "give --format" in convert(GPT2, 2)
    assert "give --token-bytes 2 or 4" in convert(f"--format dolma {GPT2}", 2)
    assert "give --token-bytes 4" in convert(f"--format dolma --token-bytes 2 {GPT2}", 2)
    assert "give --token-bytes 4" in convert(f"--format nanogpt --input in/a.npy {GPT2}", 2)
    assert "or --token-bytes 4" in convert(f"--format nanogpt --input in/a.npy {LLAMA}", 2)
    Path("narrow.bin").write_bytes(packed(ended() * 2))
    assert "check --token-bytes" in convert(f"--format nanogpt --input narrow.bin --token-bytes 4 {GPT2}", 2)
    convert(f"--format dolma --token-bytes 4 {GPT2}")
    assert written() == ended()


def test_a_loss_mask_is_dropped_only_on_request(convert):
    datatrove("in/a.ds", [[1, 2, END]])
    Path("in/a.ds.loss").write_bytes(b"\0\0\1")
    assert "in/a.ds.loss keeps 2 tokens out of the loss" in convert(GPT2, 2)
    assert "2 masked tokens" in convert(f"{GPT2} --drop-loss-masks")
    Path("in/a.ds.loss").write_bytes(b"\1\1\1")
    assert "mask" not in convert(GPT2)


def test_another_end_token_is_refused(convert):
    datatrove("in/a.ds", ended(13))
    Path("in/a.bin").write_bytes(packed(ended()))
    llm_c("a.bin", marked(13))
    assert "--eod-token 13" in convert(f"--format datatrove {GPT2}", 2)
    assert f"--eod-token {END}" in convert(f"--format nanogpt --vocab-size {END + 1}", 2)
    assert f"a.bin has no {END}" in convert(f"--input a.bin {GPT2}", 2)
    convert(f"--format datatrove {GPT2} --append-eod")
    assert written() == ended(END, ended(13))


def test_what_is_left_out_is_named(convert):
    dolma("in/a", ended())
    dolma("in/unused", [])
    Path("in/unused.npy").write_bytes(bytes(64))
    for name in ("notes.txt", ".a.npy", "done.bin", "done.idx"):
        Path("in", name).write_bytes(b"1234")
    os.symlink(".", "in/loop")
    output = convert(GPT2)
    assert all(f"in/{name}" in output for name in ("unused.npy", "notes.txt", ".a.npy", "done.bin"))
    assert written() == ended()


def cut(name, count):
    os.truncate(name, os.path.getsize(name) - count)


def interrupt_a_shuffle():
    datatrove("in/00000_unshuffled.ds", ended())
    datatrove("in/00000_00000_doc_shuffled.ds", ended()[1:])


def halve_wide_tokens():
    dolma("in/a", ended(), 4)
    cut("in/a.npy", len(packed(ended())))


@pytest.mark.parametrize(
    ("format", "damage", "message"),
    [
        ("datatrove", lambda: cut("in/a.ds", 2), "in/a.ds has 220 bytes, and in/a.ds.metadata describes 111"),
        ("datatrove", lambda: cut("in/a.ds.index", 8), "in/a.ds.index describes 107 tokens"),
        ("datatrove", lambda: cut("in/a.ds.index", 3), "in/a.ds.index is cut short"),
        ("datatrove", lambda: cut("in/a.ds.metadata", 9), "in/a.ds.metadata has no count"),
        ("datatrove", lambda: Path("in/a.ds.loss").touch(), "in/a.ds.loss has 0 bytes"),
        ("datatrove", lambda: Path("in/b.ds.index").touch(), "in/b.ds is missing"),
        ("datatrove", lambda: datatrove("in/b.ds", ended(), tokenizer="other"), "several tokenizers"),
        ("datatrove", lambda: datatrove("in/val/b.ds", ended()), "in/val/b.ds for validation"),
        ("datatrove", lambda: datatrove("in/b.ds", [[1, END + 1]]), "in/b.ds has the id 50257 as token 2"),
        ("datatrove", interrupt_a_shuffle, "repeats documents of in/00000_unshuffled.ds"),
        ("dolma", lambda: cut("in/a.npy", 2), "in/a.npy has 220 bytes, and in/a.csv.gz describes 111"),
        ("dolma", lambda: cut("in/a.csv.gz", 12), "in/a.csv.gz is cut short"),
        ("dolma", lambda: os.truncate("in/a.csv.gz", 0), "in/a.csv.gz describes 0 tokens"),
        ("dolma", lambda: Path("in/a.csv.gz").write_bytes(gzip.compress(b"0,4,a,b,1\n5,111,a,b,2")), "row 2 does not"),
        ("dolma", halve_wide_tokens, "in/a.npy seems to have tokens of 4 bytes"),
        ("dolma", lambda: np.save("in/b.npy", [1]), "in/b.npy has NumPy's header"),
        ("llm.c", lambda: cut("in/train.bin", 2), "in/train.bin has 1,244 bytes, and its header promises 1,246"),
        ("llm.c", lambda: os.truncate("in/train.bin", 6), "in/train.bin is cut short"),
        ("llm.c", lambda: llm_c("in/web_val_000000.bin", marked()), "in/web_val_000000.bin for validation"),
        ("llm.c", lambda: llm_c("in/b.bin", marked(LLAMA_START), 4), "several formats"),
        ("llm.c", lambda: Path("in/b.bin").write_bytes(b"12"), "in/b.bin lacks llm.c's header"),
        ("llm.c", lambda: Path("in/b.bin").write_bytes(struct.pack("<i", 20240522)), "evaluation questions"),
        ("nanogpt", lambda: None, "give --format llm.c"),
        ("nanogpt", lambda: Path("in/train.bin").write_bytes(b"123"), "in/train.bin has 3 bytes"),
        ("nanogpt", lambda: os.truncate("in/train.bin", 0), "--input holds no tokens"),
        ("nanogpt --output-prefix in/train", lambda: None, "would overwrite in/train.bin"),
        ("nanogpt --input absent", lambda: None, "--input absent: no such file"),
    ],
)
def test_bad_input_gets_one_error_and_no_output(convert, format, damage, message):
    datatrove("in/a.ds", ended())
    dolma("in/a", ended())
    llm_c("in/train.bin", marked())
    damage()
    output = convert(f"--format {format} {GPT2}", 2)
    assert message in output.partition("error: ")[2]
    assert "problems" not in output
