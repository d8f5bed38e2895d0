"""The manual's tutorials run as they are written, and print what they show."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT
from tests.processes import Process

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
DECIMAL = r"\d+\.\d+"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def follow(page, folder):
    """Runs its commands in a stand-in for the checkout, and returns what they print."""
    for name in ("examples", "pretrain_gpt.py"):
        (folder / name).symlink_to(ROOT / name)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    env |= {"HF_DATASETS_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    argv = ["bash", "-e", "-o", "pipefail", "-c", "\n".join(blocks(page, "sh"))]
    output = Process(lambda: subprocess.call(argv, cwd=folder, env=env)).wait().output
    assert "warning" not in output
    lines = iter(output.splitlines())
    for shown in "".join(blocks(page, "text")).splitlines():
        assert any(reads_as(shown, line) for line in lines), f"{shown!r} is not in its place in:\n{output}"
    return output


def reads_as(shown, line):
    """Three dots stand for any text, and a decimal may be off by one in its last digit."""
    parts = [f"({DECIMAL})".join(map(re.escape, re.split(DECIMAL, part))) for part in shown.split("...")]
    match = re.fullmatch(".*".join(parts), line)
    return match and all(
        abs(float(ours) - float(theirs)) < 1.5 * 10 ** -len(theirs.split(".")[1])
        for ours, theirs in zip(match.groups(), re.findall(DECIMAL, shown), strict=True)
    )


@pytest.mark.slow
def test_the_first_run(tmp_path):
    follow("first-run.md", tmp_path)
    assert (tmp_path / "runs/first.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_fine_tuning(tmp_path):
    before, after = map(float, re.findall(f"validation loss ({DECIMAL})", follow("fine-tuning.md", tmp_path)))
    assert after < before - 0.02 < 3.5
    assert "chat_template" in (tmp_path / "runs/tuning/model/tokenizer_config.json").read_text()


@pytest.mark.slow
def test_comparing(tmp_path):
    follow("comparing.md", tmp_path)
    folder = tmp_path / "runs/cooldowns"
    main, same, prose = (
        json.loads([line for line in (folder / f"{name}.jsonl").read_text().splitlines() if "valid_loss" in line][-1])
        for name in ("main", "same-blend", "more-prose")
    )
    assert same["valid_loss"] < main["valid_loss"] < prose["valid_loss"]
    assert prose["valid_loss_by_source"]["prose"] < same["valid_loss_by_source"]["prose"]
    assert (folder / "comparison.png").stat().st_size and (folder / "model/model.safetensors").stat().st_size


@pytest.mark.slow
def test_a_whole_recipe(tmp_path):
    follow("recipes.md", tmp_path)
    assert json.loads((tmp_path / "runs/recipe/model/config.json").read_text())["max_position_embeddings"] == 256


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    targets = {}
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (page.name, path, anchor)
            targets.setdefault(page.name, {page}).add(target)
    assert set(PAGES) <= targets["README.md"]
    assert set(ROOT.glob("examples/*.*")) <= targets["examples.md"]
