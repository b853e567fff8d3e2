"""The wheel, the command's start, and the examples in the docs."""

import os
import re
import tomllib
import zipfile

import pytest
from helpers import ROOT, SAMPLE, python

from double_agent.cli import COMMANDS

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text("utf-8"), re.DOTALL)


def test_the_wheel_works_beside_a_contestants_own_solution(tmp_path):
    assert python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"double_agent"}
        assert wheel.read("double_agent/solution.py") == (ROOT / "solution.py").read_bytes()
        assert "double_agent/py.typed" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    (tmp_path / "solution.py").write_text("raise SystemExit('the contestant\\'s own file was imported')")
    commands = [["solve", str(SAMPLE), "--effort", "fast"], ["report", str(SAMPLE), "submission.zip"], ["notebook"]]
    script = f"""
import importlib, double_agent.cli as cli
assert 'site' in cli.__file__
for module, _ in cli.COMMANDS.values(): importlib.import_module('double_agent.' + module)
exit(sum(map(cli.main, {commands})))"""
    done = python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr
    assert "def search_round" in (tmp_path / "solution.ipynb").read_text("utf-8")


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "double_agent", "--help", cwd=ROOT)
    assert done.returncode == 0 and "torch" not in done.stderr
    assert all(command in done.stdout for command in COMMANDS)


def test_requirements_agree_with_the_package():
    requirements = {line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#"}
    assert requirements <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


@pytest.mark.parametrize("number", range(4))
def test_the_docs_examples(number, tmp_path, monkeypatch):
    """Each example ends in its own assertion."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    assert len(EXAMPLES) == 4 and "\nassert " in EXAMPLES[number]
    exec(EXAMPLES[number], {})
