"""Corpora as people save them."""

import bz2
import gzip
import json
import lzma
import os
import re
import signal
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import data_tools.__main__
from data_tools import corpus as corpora
from data_tools import preprocess
from data_tools.journal import Journal, Mark
from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.data.origins import Origins
from megatron_ext.data.token_file import TokenFile
from megatron_ext.tokenizer import load_tokenizer
from tests.harness import data_command
from tests.processes import Process

TEXTS = ["first one", "caf\u00e9 \u2028 \x85 \U0001f600", "  spells </s> and <|endoftext|> ", "last"]
LINES = "".join(json.dumps({"text": text, "n": 1}, ensure_ascii=False) + "\n" for text in TEXTS)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def long_window_zstd(content):
    """As `zstd --long=31` writes it from a pipe: with no length known, the frame asks for a window of 2 GiB."""
    from xopen import zstd as library

    compressor = library.ZstdCompressor(options={library.CompressionParameter.window_log: 31})
    return compressor.compress(content) + compressor.flush()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := pyarrow.BufferOutputStream(), row_group_size=2)
    return buffer.getvalue().to_pybytes()


@pytest.fixture
def run(corpus, tmp_path):
    def run(*argv, prefix="out/p", **options):
        tokenizer = ["--tokenizer-model", corpus.tokenizer]
        return data_command("preprocess", *tokenizer, "--output-prefix", tmp_path / prefix, *argv, **options)

    return run


def texts_in(corpus, prefix):
    """In the order that they had before the shuffle."""
    file, tokenizer = (
        TokenFile(str(prefix)),
        load_tokenizer(schema.TokenizerFlags(tokenizer_model=str(corpus.tokenizer))),
    )
    ids, ends = file.read([(0, file.tokens)]).tolist(), [file.document_offset(n) for n in range(file.documents + 1)]
    assert [place + 1 for place, id in enumerate(ids) if id == tokenizer.eod] == ends[1:]
    numbers = Origins(file).records(0, file.documents)["number"]
    return [tokenizer.decode(ids[ends[place] : ends[place + 1]]) for place in numbers.argsort()]


def content_of(prefix):
    return [Path(f"{prefix}_text_document.{ending}").read_bytes() for ending in ("bin", "idx", "meta.json", "origins")]


SAVED_AS = {
    "clean.jsonl": LINES.encode(),
    "named.json": LINES.encode(),
    "no-ending": LINES.encode(),
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "crlf-blank.jsonl": ("\r\n" + LINES.replace("\n", "\r\n \r\n")).encode(),
    "no-last-newline.jsonl": LINES.rstrip().encode(),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16be.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "empty-texts.jsonl": ('{"text": ""}\n{"text": null}\n' + LINES).encode(),
    "two-members.json.gz": gzip.compress(LINES.encode()[:30]) + gzip.compress(LINES.encode()[30:]),
    "two-frames.jsonl.zst": zstd(LINES.encode()[:30]) + zstd(LINES.encode()[30:]),
    "parallel.jsonl.zst": b"P*M\x18\4\0\0\0\0\0\0\0" + zstd(LINES.encode()),
    "long-window.jsonl.zst": long_window_zstd(LINES.encode()),
    "two-streams.jsonl.xz": lzma.compress(LINES.encode()[:30]) + lzma.compress(LINES.encode()[30:]),
    "two-streams.jsonl.bz2": bz2.compress(LINES.encode()[:30]) + bz2.compress(LINES.encode()[30:]),
    "compressed-but-not-named-so.jsonl": gzip.compress(LINES.encode()),
    "named-so-but-not-compressed.jsonl.gz": LINES.encode(),
    "utf32.jsonl": LINES.encode("utf-32"),
    "lines.txt": "\r\n\r\n".join(TEXTS).encode("utf-8-sig"),
    "lines.txt.gz": gzip.compress("\n".join(TEXTS).encode("utf-16")),
    "table.parquet": parquet(text=[None, *TEXTS], n=range(5)),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_form_gives_the_same_documents(run, corpus, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_AS[name])
    output = run("--input", tmp_path / name, *["--text-unit", "line"] * (".txt" in name))
    assert texts_in(corpus, tmp_path / "out/p_text_document") == TEXTS
    assert ("skipped 2 empty" in output) == (name == "empty-texts.jsonl")
    assert len(list((tmp_path / "out").iterdir())) == 4


@pytest.mark.parametrize(("unit", "expected"), [("paragraph", ["a\nb\n", "c\n"]), ("file", ["a\nb\n\n\nc\n"])])
def test_units_of_plain_text(run, corpus, tmp_path, unit, expected):
    (tmp_path / "t.txt").write_bytes(b"a\r\nb\r\n\r\n\r\nc")
    run("--input", tmp_path / "t.txt", "--text-unit", unit)
    assert texts_in(corpus, tmp_path / "out/p_text_document") == expected


@pytest.mark.parametrize("name", ["book.txt", "book-without-ending"])
def test_plain_text_needs_its_unit_before_any_work_is_done(run, corpus, tmp_path, name):
    book = "def f():\n    return 1\n\nThe end.\nNext line.\n"
    (tmp_path / name).write_text(book)
    for inputs in ([tmp_path / name], [corpus.text, tmp_path / name]):
        refused = run("--input", *inputs, status=2)
        assert f"{name} is plain text" in refused and "give --text-unit file" in refused
        assert not list(tmp_path.glob("out/*"))
    run("--input", tmp_path / name, "--text-unit", "file")
    assert texts_in(corpus, tmp_path / "out/p_text_document") == [book]


def test_a_tokenizer_that_is_trained_on_plain_text_learns_its_newlines(tmp_path):
    (tmp_path / "t.txt").write_text("".join(f"line {number} of the text:\n" for number in range(200)))
    data_command(
        "train-tokenizer", "--input", tmp_path / "t.txt", "--vocab-size", 290, "--output", tmp_path / "t.model"
    )
    tokenizer = load_tokenizer(schema.TokenizerFlags(tokenizer_model=str(tmp_path / "t.model")))
    assert any("\n" in piece for piece in tokenizer.spellings())


def test_several_keys_and_inspect(run, corpus, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"q": "why", "a": "because"}\n{"q": "how", "a": ""}\n')
    run("--input", tmp_path / "t.jsonl", "--json-keys", "q", "a")
    assert [texts_in(corpus, tmp_path / f"out/p_{key}_document") for key in "qa"] == [["why", "how"], ["because"]]
    shown = data_command("inspect", tmp_path / "out/p_q_document")
    assert "documents   2" in shown
    assert "'how⟦</s>⟧'" in shown


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_nested_keys(run, corpus, tmp_path, name):
    rows = [{"text": "inner"}, None, {"text": "more"}]
    lines = "".join(json.dumps({"meta": row, "a.b": "dotted"}) + "\n" for row in rows)
    (tmp_path / name).write_bytes(lines.encode() if "json" in name else parquet(meta=rows, **{"a.b": ["dotted"] * 3}))
    run("--input", tmp_path / name, "--json-keys", "meta.text", "a.b")
    assert texts_in(corpus, tmp_path / "out/p_meta.text_document") == ["inner", "more"]
    assert texts_in(corpus, tmp_path / "out/p_a.b_document") == ["dotted"] * 3
    assert "from ['meta.text'" in run("--input", tmp_path / name, "--json-keys", "meta.body", status=2)


def test_a_line_without_end_is_refused_at_the_limit(run, tmp_path):
    """Its end is damaged, so a reader that got there would tell of that."""
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(b'{"text": "' + b"x" * 10**7) * 100 + b"\x1f\x8b")
    assert "t.jsonl.gz:1: the document is over" in run("--input", tmp_path, "--max-document-mb", 1, status=2)


def test_megatrons_other_options_get_a_note(run, corpus):
    options = ["--dataset-impl", "mmap", "--chunk-size", 25, "--log-interval", 1000, "--partitions", 1]
    assert "the result: --dataset-impl --chunk-size --log-interval --partitions" in run(
        "--input", corpus.text, *options
    )


def test_every_file_of_a_folder_is_read_or_named(run, corpus, tmp_path):
    (folder := tmp_path / "in/deep").mkdir(parents=True)
    read = {"a.jsonl": bytes, "a.jsonl.gz": gzip.compress, "deep/b.JSONL.XZ": lzma.compress, "c.json.bz2": bz2.compress}
    for name, compress in read.items():
        (folder.parent / name).write_bytes(compress(json.dumps({"text": name}).encode()))
    left_out = [".hidden.jsonl", "d.jsonl.lz4", "README.md", "shard-without-ending"]
    for name in [*left_out, "LICENSE.txt", *(f"sum{number}.md5" for number in range(30))]:
        (folder / name).write_text("other")
    links = {"broken.jsonl": "nowhere", "same.jsonl": "../a.jsonl", "loop": ".."}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert "LICENSE.txt is plain text" in run("--input", folder.parent, status=2)
    output = run("--input", folder.parent, "--text-unit", "line")
    assert sorted(texts_in(corpus, tmp_path / "out/p_text_document")) == sorted(["other", *read])
    assert f"reading 5 files: 4 JSON Lines, 1 plain text\nplain text: {folder}/LICENSE.txt" in output
    named = "".join(line for line in output.splitlines() if line.startswith("left out"))
    assert [name for name in [*left_out, *links] if name not in named] == []
    assert "and 23 more" in named


def lines_of(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def test_a_copy_is_left_out_in_whatever_form_and_by_whichever_part(run, corpus, tmp_path):
    texts = [f"document {number}" for number in range(40)]
    other = [*texts[:-1], "another end"]
    (folder := tmp_path / "in").mkdir()
    shards = {"a.jsonl": lines_of(texts), "a.jsonl.gz": gzip.compress(lines_of(texts)), "b.jsonl": lines_of(other)}
    shards |= {"c.jsonl": lines_of(texts), "d.parquet": parquet(text=texts), "e.jsonl": b"", "f.jsonl": b""}
    shards["g.jsonl"] = lines_of(other).replace(b"\n", b"\r\n")
    for name, content in shards.items():
        (folder / name).write_bytes(content)
    output = run("--input", folder)
    assert texts_in(corpus, tmp_path / "out/p_text_document") == texts + other
    copies = {"a.jsonl.gz": "a.jsonl", "c.jsonl": "a.jsonl", "d.parquet": "a.jsonl", "g.jsonl": "b.jsonl"}
    assert dict(re.findall(r"in/(\S+) \(of \S+/in/(\S+)\)", output)) == copies
    for part in range(3):
        run("--input", folder, "--part", f"{part}/3", prefix=f"parts/{part}")
    data_command("merge", "--input", tmp_path / "parts", "--output-prefix", tmp_path / "merged_text_document")
    assert content_of(tmp_path / "merged") == content_of(tmp_path / "out/p")

    (folder / "joined.jsonl").write_bytes(lines_of(texts + other))
    assert f"joined.jsonl begins with all of {folder}/a.jsonl," in run("--input", folder, status=2)


def test_a_pipe_is_read_once_and_whole(run, corpus, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(lines_of(["file"]))
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(lines_of(["pipe"]))
        run("--input", tmp_path / "a.jsonl", f"/dev/fd/{reader}")
    assert texts_in(corpus, tmp_path / "out/p_text_document") == ["file", "pipe"]


URLS = [
    "preprocess --vocab-size 9 --input t.jsonl --output-prefix ftp://lab/p",
    "preprocess --vocab-size 9 --input ftp://lab/t.jsonl --output-prefix p",
    "preprocess --tokenizer-model https://lab/t.model --input t.jsonl --output-prefix p",
    "train-tokenizer --vocab-size 300 --input t.jsonl --output az://lab/t.model",
    "merge --input p --output-prefix ftp://lab/m",
    "merge --input ftp://lab/p --output-prefix m",
    "inspect file:///p",
]


def test_a_url_is_no_path_and_a_tilde_is_home(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("t.jsonl").write_bytes(lines_of(["1 2"]))
    for line in URLS:
        assert data_tools.__main__.main(line.split()) == 2
        assert re.search(r"\S+://\S+ is a URL", capsys.readouterr().err), line
    data_command("preprocess", "--vocab-size", 9, "--input", "t.jsonl", "--output-prefix=~/p")
    data_command("merge", "--input", "~/*.idx", "--output-prefix=~/m")
    assert "1 2" in data_command("inspect", "~/m")
    assert sorted(os.listdir()) == ["home", "t.jsonl"]


BAD_LINES = {
    b'{"text": "cut': "not valid JSON",
    b'{"text": "\xe9"}': "not valid UTF-8",
    b'{"body": "x", "id": 1}': "no key 'text'; choose --json-keys from ['body']",
    b'{"text": 5}': "'text' holds a value of type int",
    b'{"text": "\\ud800"}': "'text' holds half of a surrogate pair",
    b'"bare"': "not a JSON object",
    b'{"text": "' + b"x" * 10**6 + b'"}': "the document is over the limit of 1,000,000 characters",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line_stops_or_is_listed(run, corpus, tmp_path, line):
    (tmp_path / "t.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    argv, expected = ["--input", tmp_path / "t.jsonl", "--max-document-mb", 1], f"t.jsonl:3: {BAD_LINES[line]}"
    refused = run(*argv, status=2)
    assert expected in refused and "--skip-bad-lines" in refused
    assert list((tmp_path / "out").iterdir()) == []
    assert expected in run(*argv, "--skip-bad-lines")
    assert expected in (tmp_path / "out/p.skipped.txt").read_text()
    assert texts_in(corpus, tmp_path / "out/p_text_document") == ["a", "b"]


BAD_FILES = {
    "array.json": (b'[\n{"text": "a"}]', "a JSON array"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cut short or damaged"),
    "cut.jsonl.zst": (zstd(LINES.encode())[:-4], "cut short or damaged"),
    "cut.jsonl.xz": (lzma.compress(LINES.encode())[:-20], "cut short or damaged"),
    "cut.jsonl.bz2": (bz2.compress(LINES.encode())[:-20], "cut short or damaged"),
    "bad-seam.jsonl.bz2": (bz2.compress(LINES.encode()) + b"?" * 10**6, "cut short or damaged"),
    "cut.parquet": (parquet(text=TEXTS)[:-9], "cut short or damaged"),
    "other.parquet": (parquet(body=TEXTS), "choose --json-keys from ['body']"),
    "unmarked.jsonl": (LINES.encode("utf-16-le"), "UTF-16 without its byte-order mark"),
    "table.csv": (b"text\na\n", ".csv is not read"),
    "empty.jsonl": (b"", "holds no text"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name(run, tmp_path, name):
    (tmp_path / name).write_bytes(BAD_FILES[name][0])
    assert BAD_FILES[name][1] in run("--input", tmp_path / name, "--skip-bad-lines", status=2)


def test_ids_beyond_16_bits(tmp_path):
    (tmp_path / "t.txt").write_text("1 69999\n")
    argv = ["preprocess", "--input", tmp_path / "t.txt", "--text-unit", "line", "--output-prefix", tmp_path / "p"]
    argv.append("--vocab-size")
    assert "t.txt:1: NullTokenizer reads ids from 0 to 100" in data_command(*argv, 100, status=2)
    data_command(*argv, 70_000)
    assert TokenFile(str(tmp_path / "p_text_document")).read([(0, 3)]).tolist() == [1, 69_999, 70_000]


@pytest.fixture
def shards(corpus, tmp_path):
    (folder := tmp_path / "in [x]").mkdir()
    lines = corpus.text.read_text().splitlines(keepends=True)
    for number in range(5):
        (folder / f"{number}.jsonl").write_text("".join(lines[number::2]))
    (folder / "README.md").write_text("not a shard")
    return folder


def test_workers_globs_and_merged_parts_give_the_same_bytes(run, shards, tmp_path):
    run("--input", shards, "--workers", 1)
    run("--input", tmp_path / "in*" / "*.jsonl", "--workers", 3, prefix="three/p")
    for part in range(7):
        run("--input", shards, "--part", f"{part}/7", prefix=f"parts/{part}")
    data_command("merge", "--input", tmp_path / "parts", "--output-prefix", tmp_path / "merged_text_document")
    assert content_of(tmp_path / "out/p") == content_of(tmp_path / "three/p") == content_of(tmp_path / "merged")


def test_parts_of_different_inputs_are_not_merged(run, shards, tmp_path):
    def merge(status=2):
        return data_command("merge", "--input", tmp_path / "parts", "--output-prefix", tmp_path / "all", status=status)

    run("--input", shards, "--part", "0/3", prefix="parts/a")
    run("--input", shards, "--part", "2/3", prefix="parts/c")
    assert "lacks part 1 of 3" in merge()
    (shards / "00.jsonl").write_text('{"text": "late"}')
    run("--input", shards, "--part", "1/3", prefix="parts/b")
    assert f"{tmp_path}/parts/b_text_document came from another list of input files" in merge()
    (shards / "00.jsonl").unlink()
    run("--input", shards.rename(tmp_path / "moved"), "--part", "1/3", prefix="parts/b")
    merge(status=0)
    run("--input", tmp_path / "moved", "--part", "1/3", prefix="parts/b-again")
    assert "has a part twice" in merge()
    (tmp_path / "parts/b-again_text_document.idx").unlink()
    assert "b-again_text_document.bin has no index" in merge()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_run_goes_on_from_its_last_shard(run, corpus, shards, tmp_path, how):
    def stall_in_the_fourth_shard():
        real = preprocess._Output.add

        def add(self, encoded):
            real(self, encoded)
            if self.mark.shards == 3:
                self.commit()
                (tmp_path / "stalled").touch()
                time.sleep(100)

        preprocess._Output.add = add

    argv = ["preprocess", "--tokenizer-model", corpus.tokenizer, "--append-eod", "--input", shards]
    argv = list(map(str, [*argv, "--output-prefix", tmp_path / "out/p"]))
    first = Process(lambda: data_tools.__main__.main(argv), stall_in_the_fourth_shard)
    first.until((tmp_path / "stalled").exists)
    assert "another preprocess is writing" in run("--input", shards, status=2)
    os.kill(first.pid, how)
    first.wait(130 if how == signal.SIGINT else -how)
    assert not [path for path in (tmp_path / "out").iterdir() if path.suffix in (".bin", ".idx")]
    assert "going on after 3 of 5 files" in run("--input", shards)
    run("--input", shards, prefix="whole/p")
    assert content_of(tmp_path / "out/p") == content_of(tmp_path / "whole/p")


@pytest.mark.parametrize("change", ["settings", "size", "time", "order", "later shard"])
def test_the_journal_is_void_after_any_change_but_one_to_a_later_shard(tmp_path, change):
    def write(path, text, time=10**9):
        path.write_text(text)
        os.utime(path, (time, time))
        return path

    files, mark = [write(tmp_path / name, "old") for name in "ab"], Mark(1, [1], [3], [0])
    Journal(tmp_path / "p", "settings", files).write(mark)
    write(files[0], "longer" if change == "size" else "old", 10**9 + (change == "time"))
    write(files[1], "mended" if change == "later shard" else "old")
    again = Journal(
        tmp_path / "p", "others" if change == "settings" else "settings", files[:: -1 if change == "order" else 1]
    )
    assert again.read() == (mark if change == "later shard" else None)


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(SAVED_AS)),
    st.lists(st.tuples(st.integers(0, 2000), st.binary(max_size=3), st.integers(0, 3)), max_size=3),
    st.sampled_from(corpora.TEXT_UNITS),
)
def test_a_fuzzed_file_gives_text_or_a_clear_error(tmp_path_factory, name, edits, unit):
    content = bytearray(SAVED_AS[name])
    for place, inserted, removed in edits:
        content[place % len(content) : place % len(content) + removed] = inserted
    (path := tmp_path_factory.mktemp("fuzz") / name).write_bytes(content)
    reading = corpora.Reading(text_unit=unit, limit=70)
    try:
        for batch in corpora.batches(str(path), reading):
            for _, item in batch.items:
                assert all(text.encode().decode() == text for text in corpora.parse(batch.kind, item, reading))
    except InputError as error:
        assert str(error).startswith(str(path))
    except corpora.BadLine as error:
        assert len(str(error)) > 10
