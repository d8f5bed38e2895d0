import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import GPT, ROOT, Recorded, argv_of, assert_same_run, one_process


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_outside_the_checkout(tmp_path, source):
    def run(*argv, **options):
        return subprocess.run(
            list(map(str, argv)), check=True, cwd=tmp_path, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", project)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm."],
        ):
            run("git", "-C", project, *words)
        package = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, package)
    env = os.environ | {"PYTHONPATH": str(site)}
    where = run(
        sys.executable, "-c", "import data_tools, megatron_ext as m; print(data_tools.__file__, m.__file__)", env=env
    )
    assert where.count(str(site)) == 2
    run(site / "bin/megatron-ext", "train", *argv_of(GPT | {"metrics_file": "m.jsonl"}), env=env)
    assert_same_run(Recorded(tmp_path / "m.jsonl"), one_process(GPT))
