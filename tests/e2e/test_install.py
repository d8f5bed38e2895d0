"""The package as a user installs it: outside the checkout, and with none of its extras."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.harness import GPT, ROOT, Recorded, argv_of, assert_same_run, one_process


def run(folder, *argv, status=0):
    done = subprocess.run(list(map(str, argv)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def required_by(distribution, extras, found):
    for requirement in map(Requirement, distribution.requires or ()):
        applies = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if applies and (key := (requirement.name, frozenset(requirement.extras))) not in found:
            found[key] = importlib.metadata.distribution(requirement.name)
            required_by(found[key], requirement.extras, found)
    return found.values()


def install(folder, source):
    """Into a new environment. What the package requires is linked from this one, so that nothing is downloaded."""
    project, env = folder / "project", folder / "env"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run(folder, sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", project)
        (package,) = folder.glob("*.whl")
    else:
        for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm."):
            run(project, "git", *words.split())
        package = f"git+{project.as_uri()}"
    venv.create(env, symlinks=True)
    run(folder, sys.executable, "-m", "pip", "--python", env / "bin/python", "install", "-q", "--no-deps", package)
    site = Path(sysconfig.get_path("purelib", vars={"base": env}))
    (ours,) = importlib.metadata.distributions(path=[str(site)])
    for distribution in required_by(ours, (), {}):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(distribution.locate_file(name))
    return env / "bin"


def assert_it_trains(folder, programs):
    code = "import data_tools, megatron_ext as m; print(data_tools.__file__, m.__file__)"
    assert run(folder, programs / "python", "-c", code).count(str(programs.parent)) == 2
    run(folder, programs / "megatron-ext", "train", *argv_of(GPT | {"metrics_file": "m.jsonl"}))
    assert_same_run(Recorded(folder / "m.jsonl"), one_process(GPT))


@pytest.mark.parametrize(
    ("name", "taken", "refused"),
    [
        ("megatron-core", ["0.16.1", "0.17.0rc0+1a2b3c4", "0.20.0+1a2b3c4", "0.21.1"], ["0.16.0", "0.22.0rc0"]),
        ("transformer_engine", ["2.11.0+1a2b3c4", "2.14.0", "2.20.2+1a2b3c4", "2.21.0"], ["2.10.0", "2.22.0.dev0"]),
    ],
)
def test_installing_keeps_an_images_own_builds(name, taken, refused):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["te"]])
    (wanted,) = (one.specifier for one in required if one.name == name)
    assert list(wanted.filter([*taken, *refused], prereleases=True)) == taken


@pytest.mark.slow
def test_it_installs_from_git(tmp_path):
    assert_it_trains(tmp_path, install(tmp_path, "git"))


@pytest.mark.slow
def test_the_wheel_trains_without_the_extras_and_names_each_that_a_feature_needs(tmp_path):
    assert_it_trains(tmp_path, programs := install(tmp_path, "wheel"))
    command, python = programs / "megatron-ext", programs / "python"
    for argv, advice in (
        (["train", "--tensorboard-dir", "board"], "pip install tensorboard"),
        (["train", "--eval-tasks", "hellaswag"], "pip install 'megatron-ext[eval]'"),
        (["ray", "--address", "auto"], "pip install 'megatron-ext[ray]'"),
    ):
        assert advice in run(tmp_path, command, *argv, *argv_of(GPT), status=2)
    dashboard = run(tmp_path, python, ROOT / "examples/dashboard.py", "entity", "project", status=1)
    assert "pip install 'megatron-ext[dashboard]'" in dashboard
