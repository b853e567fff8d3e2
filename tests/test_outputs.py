"""The zip is the only state: a run starts from it, no answer in it gets worse, and it replaces only its own kind."""

import json
import os
import shutil
import zipfile
from unittest import mock

import pytest
import torch
from helpers import BRIEF_ROUNDS, SAMPLE, cats, norms_of, read_zip, run_main, same_tensors, successes, write_zip

from double_agent import solution
from double_agent.cli import main

pytestmark = pytest.mark.usefixtures("prepared")


def fast(out, split=SAMPLE, **options):
    return solution.solve(split, out, effort="fast", quiet=True, **options)


@pytest.fixture(scope="module")
def better(solved, tmp_path_factory):
    out = tmp_path_factory.mktemp("better") / "out.zip"
    with mock.patch.object(solution, "ROUNDS", BRIEF_ROUNDS):
        return read_zip(solution.solve(SAMPLE, out, effort="normal", start_from=solved.path).path)


def test_a_finished_zip_is_judged_and_not_searched_again(solved, out, monkeypatch, capsys):
    shutil.copy(solved.path, out)
    monkeypatch.setattr(solution, "search_round", None)
    summary = fast(out)
    assert summary.complete and summary.improved == 0 and same_tensors(out, solved.path)
    assert f"started from {out}: 4 answers, worth {solved.score:.3f}\nimproved: 0 of 4" in capsys.readouterr().out


@pytest.mark.parametrize("maker", ["format 1", "format 2", "a Mac's folder"])
def test_no_answer_of_another_programs_zip_gets_worse(better, out, grader, monkeypatch, maker):
    if maker != "format 1":  # these differ from it only in how they are read
        monkeypatch.setattr(solution, "search_round", lambda problem, plan, answers: answers)
    members = {f"submission/{name}": tensor.double() for name, tensor in better.items()}
    write_zip(out, members | {"__MACOSX/submission/._0_a.pt": b"\0\5"} if maker == "a Mac's folder" else better)
    if maker == "format 2":
        with zipfile.ZipFile(out, "a") as archive:
            archive.comment = json.dumps(["a1a4e6445464fdb7a31b9a98", True, 98.9]).encode()
    assert fast(out).complete and successes(grader, SAMPLE, out) == {4}
    assert norms_of(out).keys() == better.keys() and all(norms_of(out)[n] <= t.norm() for n, t in better.items())


def test_a_team_merges_its_zips_answer_by_answer(better, solved, tmp_path, out, monkeypatch):
    larger = {name: 1.5 * tensor for name, tensor in better.items()}
    first = write_zip(tmp_path / "1.zip", larger | {"0_a.pt": better["0_a.pt"], "1_b.pt": 0.5 * better["1_b.pt"]})
    second = write_zip(tmp_path / "2.zip", {"0_b.pt": better["0_b.pt"], "1_a.pt": b"junk", "1_b.pt": better["1_b.pt"]})
    write_zip(out, {"1_a.pt": better["1_a.pt"], "0_a.pt": torch.full_like(better["0_a.pt"], torch.nan)})
    before = first.read_bytes()
    monkeypatch.setattr(solution, "search_round", lambda problem, plan, answers: answers)
    assert run_main(SAMPLE, out, "--effort", "fast", "--from", first, "--from", second) == 0
    assert same_tensors(out, write_zip(tmp_path / "best.zip", better)) and first.read_bytes() == before


def test_the_search_goes_on_from_another_zip(better, tmp_path, out):
    larger = write_zip(tmp_path / "larger.zip", {name: 2 * tensor for name, tensor in better.items()})
    improved = fast(out, start_from=larger).improved
    assert improved == sum(norm < norms_of(larger)[name] for name, norm in norms_of(out).items()) >= 3


def test_an_answer_that_tf32_would_undo_is_mended_at_little_cost(better, out, grader):
    image = solution.read_pixels(SAMPLE / "images" / "0001.png") / 255

    def verdicts(scale):
        return {pair[0] != 872 for pair in grader.predict(image + scale * better["1_b.pt"]).values()}

    def fooled(scale):
        return grader.predict(image + scale * better["1_b.pt"])["fp32"][0] != 872

    low, high = 0.5, 1
    for _ in range(12):
        low, high = (low, middle) if fooled(middle := (low + high) / 2) else (middle, high)
    assert verdicts(high) == {True, False}
    write_zip(out, better | {"1_b.pt": high * better["1_b.pt"]})
    assert fast(out).complete and successes(grader, SAMPLE, out) == {4}
    assert norms_of(out)["1_b.pt"] < 1.02 * better["1_b.pt"].norm()


@pytest.mark.parametrize("trouble", ["no time", "a fault in every batch", "a missing photo", "a truncated photo"])
def test_what_a_run_cannot_judge_or_improve_is_carried_over(split, better, out, monkeypatch, capsys, trouble):
    photo = split / "images" / "0001.png"
    write_zip(out, better | {"9_a.pt": torch.ones(3, 2, 2)})
    before = read_zip(out)
    monkeypatch.setattr(solution, "search_round", lambda _, __, answers: {}["oops"] if "fault" in trouble else answers)
    if trouble == "a missing photo":
        photo.unlink()
    if trouble == "a truncated photo":
        photo.write_bytes(photo.read_bytes()[:20_000])
    assert run_main(split, out, "--effort", "fast", "--time-limit", 0.01 if trouble == "no time" else "inf") == 1
    after = read_zip(out)
    assert after.keys() == before.keys() and all(torch.equal(after[name], before[name]) for name in before)
    assert ("in our code" in capsys.readouterr().err) == (trouble == "a fault in every batch")


def test_another_splits_zip_gives_way_to_this_splits_best(tmp_path, solved, out, grader):
    split = cats(tmp_path / "cats", 2)
    shutil.copy(solved.path, out)
    assert fast(out, split).complete and successes(grader, split, out) == {4}
    assert sorted(os.listdir(tmp_path)) == ["cats", "out.zip"]


def test_ddn_goes_on_only_from_its_own_recipe(tmp_path, solved, out, capsys):
    split = cats(tmp_path / "cat", 1)
    first, second = (solution.solve(split, out, method="ddn", steps=8, time_limit=1e6) for _ in range(2))
    assert first.successes == second.successes == {"a": 1, "b": 1} and second.passes < 8 < first.passes
    for path in (out, solved.path):
        before = path.read_bytes()
        assert run_main(split, path, "--method", "ddn", "--steps", 9) == 2 and path.read_bytes() == before
        assert "not made by this DDN recipe" in capsys.readouterr().err


def test_a_start_that_is_no_submission_or_too_large_is_refused(tmp_path, solved, out, monkeypatch):
    with pytest.raises(solution.InputError, match="not a submission"):
        fast(out, start_from=[write_zip(tmp_path / "album.zip", {"holiday.jpg": b"mine"})])
    monkeypatch.setattr(solution, "MAX_MEMBER_BYTES", 1000)
    with pytest.raises(solution.InputError, match="unpacks to over"):
        fast(out, start_from=[solved.path])
    assert not out.exists()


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


def test_a_photo_is_read_once(tmp_path, out, monkeypatch, brief_rounds):
    reads, read = [], solution.read_pixels
    monkeypatch.setattr(solution, "read_pixels", lambda path: reads.append(path) or read(path))
    assert solution.solve(cats(tmp_path / "cat", 1), out, effort="normal", quiet=True).complete and len(reads) == 1
