"""A worse or partial result never replaces a whole one, and an output replaces only its own kind."""

import shutil
import zipfile

import pytest
from helpers import SAMPLE, cat, cats, read_zip, run_main, write_zip

from double_agent import solution
from double_agent.cli import main

pytestmark = pytest.mark.usefixtures("prepared")


@pytest.mark.parametrize("trouble", ["no time", "a fault in every batch", "a photo is missing"])
def test_a_partial_run_spares_a_whole_zip(split, solved, out, monkeypatch, capsys, trouble):
    shutil.copy(solved.path, out)
    if trouble == "a fault in every batch":
        monkeypatch.setattr(solution, "search_round", lambda *_: {}["oops"])
    if trouble == "a photo is missing":
        (split / "images" / "0001.png").unlink()
    assert run_main(split, out, "--effort", "fast", "--time-limit", 0.01 if trouble == "no time" else "inf") == 1
    assert out.read_bytes() == solved.path.read_bytes() and read_zip(out.with_name("out.partial.zip"))
    errors = capsys.readouterr().err
    assert ("in our code" in errors) == (trouble == "a fault in every batch") and "goes on from" not in errors


@pytest.mark.parametrize("stamped", [True, False], ids=["ours", "release 0.1's"])
def test_a_worse_run_spares_a_better_zip(solved, out, stamped):
    shutil.copy(solved.path, out) if stamped else write_zip(out, read_zip(solved.path))
    before = out.read_bytes()
    summary = solution.solve(SAMPLE, out, method="ddn", steps=1, quiet=True)
    assert summary.complete and summary.path == out.with_name("out.worse.zip") and out.read_bytes() == before


def test_the_names_beside_the_zip_are_under_the_same_rules(solved, out):
    shutil.copy(solved.path, out)
    shutil.copy(solved.path, out.with_name("out.worse.zip"))
    out.with_name("out.worse2.zip").write_text("mine")
    assert solution.solve(SAMPLE, out, method="ddn", steps=1, quiet=True).path == out.with_name("out.worse3.zip")


def test_a_better_run_and_a_run_on_other_photos_take_the_name(tmp_path, solved, out):
    write_zip(out, {name: tensor * 1.5 for name, tensor in read_zip(solved.path).items()})
    assert solution.solve(SAMPLE, out, effort="fast", quiet=True).path == out
    assert solution.solve(cats(tmp_path / "cat", 1), out, method="ddn", steps=1, quiet=True).path == out


@pytest.mark.parametrize("name", ["labels.json", "images/0001.png", "link.zip", "notes.txt", "album.zip"])
@pytest.mark.parametrize("command", ["solve", "report", "notebook"])
def test_no_output_replaces_a_file_of_another_kind(split, solved, capsys, command, name):
    (split / "link.zip").symlink_to(split / "labels.json")
    (split / "notes.txt").write_text("mine")
    with zipfile.ZipFile(split / "album.zip", "w") as archive:
        archive.writestr("holiday.jpg", "mine")
    arguments = {"solve": [split], "report": [split, solved.path, "--out"], "notebook": []}[command]
    before = (split / name).read_bytes()
    assert main([command, *map(str, arguments), str(split / name)]) == 2
    assert (split / name).read_bytes() == before and "left as it is" in capsys.readouterr().err


def test_a_report_and_a_notebook_replace_their_own_kind(solved, tmp_path):
    for command in (["report", str(SAMPLE), str(solved.path), "--out"], ["notebook"]):
        (tmp_path / command[0]).touch()
        assert [main([*command, str(tmp_path / command[0])]) for _ in range(2)] == [0, 0]


def test_only_our_own_files_leave_the_work_folder(tmp_path, out):
    folder, names = tmp_path / "out.zip.work", {"my_model.pt", "0.lock", "notes.tmp", "my.answer"}
    folder.mkdir()
    for name in names:
        (folder / name).write_text("mine")
    assert run_main(cats(tmp_path / "cat", 1), out, "--effort", "fast") == 0
    assert {path.name: path.read_text() for path in folder.iterdir()} == dict.fromkeys(names, "mine")


@pytest.mark.parametrize("after", [False, True], ids=["before its attack", "after it"])
def test_a_photo_that_changes_during_the_run_is_named_and_skipped(split, out, monkeypatch, capsys, after):
    schedule = solution.schedule

    def meddling(*arguments):
        waves = schedule(*arguments)
        if after:
            yield from waves
        cat().resize((300, 200)).save(split / "images" / "0000.png")
        yield from waves

    monkeypatch.setattr(solution, "schedule", meddling)
    summary = solution.solve(split, out, effort="fast", quiet=True)
    assert capsys.readouterr().err.count("0000.png changed during the run") == 1
    assert not summary.complete and summary.successes == {"a": 1, "b": 1} and set(read_zip(out)) == {"1_a.pt", "1_b.pt"}
