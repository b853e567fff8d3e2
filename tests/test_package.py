"""The wheel, the command's start, and the examples in the docs."""

import os
import re
import sys
import tomllib
import zipfile

import pytest
from helpers import ROOT, SAMPLE, python

from double_agent.cli import COMMANDS

pytestmark = pytest.mark.usefixtures("weights")
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL)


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
    assert "def search_round" in (tmp_path / "solution.ipynb").read_text()


def test_a_checkout_never_runs_another_solution_in_the_working_folder(tmp_path):
    (tmp_path / "solution.py").write_text("raise SystemExit('the other file ran')")
    script = "from double_agent import solve; print(solve.__wrapped__.__code__.co_filename)"
    done = python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.stdout.strip() == str(ROOT.resolve() / "solution.py"), done.stderr


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "double_agent", "--help", cwd=ROOT)
    assert done.returncode == 0 and "torch" not in done.stderr
    assert all(command in done.stdout for command in COMMANDS)


def test_the_requirements_are_the_lone_files_and_the_package_has_them_too():
    def names(lines):
        return {line.split(">")[0] for line in lines if line[0] != "#"}

    imported = set(re.findall(r"^(?:import|from) (\w+)", (ROOT / "solution.py").read_text(), re.M))
    needed = {name.replace("PIL", "pillow") for name in imported - sys.stdlib_module_names}
    assert names((ROOT / "requirements.txt").read_text().splitlines()) == needed
    assert needed <= names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


@pytest.mark.parametrize("number", range(5))
def test_the_docs_examples(number, tmp_path, monkeypatch):
    """Each example ends in its own assertion."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(ROOT / "data")
    assert len(EXAMPLES) == 5 and "\nassert " in EXAMPLES[number]
    exec(EXAMPLES[number], {})
