"""Whole runs with the real weights, judged by the evaluator."""

import math
import os
import shutil
import zipfile

import pytest
import torch
from helpers import (
    CAT_LABEL,
    ROOT,
    SAMPLE,
    cat,
    cats,
    disputed,
    python,
    read_zip,
    run_main,
    same_tensors,
    successes,
    write_split,
)
from PIL import Image

from double_agent import solution
from double_agent.contest.grader import PLAIN, read_whole_split

pytestmark = pytest.mark.usefixtures("prepared")


def test_the_sample_is_solved_in_every_arithmetic(solved, grader):
    assert successes(grader, SAMPLE, solved.path) == {4}
    card = grader.score(read_whole_split(SAMPLE), solved.path)[PLAIN]
    assert solved.score == pytest.approx(card.score, abs=1e-4) and solved.score > 98
    assert solved.complete
    assert os.listdir(solved.path.parent) == ["out.zip"]


def test_each_member_holds_its_own_tensor_alone(solved):
    tensors = read_zip(solved.path)
    assert list(tensors) == ["0_a.pt", "0_b.pt", "1_a.pt", "1_b.pt"]
    assert all(tensor.untyped_storage().nbytes() == 4 * tensor.numel() for tensor in tensors.values())


def test_alone_in_an_empty_folder_under_the_graders_environment(tmp_path, solved):
    shutil.copy(ROOT / "solution.py", tmp_path)
    environment = os.environ | {"DATA_DIR": str(SAMPLE.parent), "TEST_SPLIT": "sample", "HF_HUB_OFFLINE": "1"}
    done = python("solution.py", "--effort", "fast", "--quiet", cwd=tmp_path, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert "type A 2/2, type B 2/2" in done.stdout
    assert sorted(os.listdir(tmp_path)) == ["solution.py", "submission.zip"]
    assert same_tensors(tmp_path / "submission.zip", solved.path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_changes_nothing(mode, out, solved, two_threads):
    with mode():
        solution.solve(SAMPLE, out, effort="fast", quiet=True)
    assert same_tensors(out, solved.path) and torch.get_num_threads() == 2


def test_more_effort_gives_smaller_answers(tmp_path, out, grader, brief_rounds):
    split = cats(tmp_path / "cat", 1)
    runs = [solution.solve(split, out, effort=effort, time_limit=math.inf, quiet=True) for effort in solution.EFFORTS]
    assert runs[0].mean_norm > runs[1].mean_norm > runs[2].mean_norm
    assert successes(grader, split, out) == {2}


def test_odd_sizes_and_saturated_photos(tmp_path, out, grader, two_threads):
    images = [cat().resize(size) for size in [(256, 256), (257, 256), (61, 47), (1900, 240), (2100, 1600)]]
    images += [Image.new("RGB", (300, 300), "black"), cat().point(lambda value: 255 * (value > 110))]
    labels = [grader.predict(solution.TF.to_tensor(image))[PLAIN][0] for image in images]
    split = write_split(tmp_path / "odd", images, labels)
    assert run_main(split, out, "--effort", "fast") == 0
    assert successes(grader, split, out) == {14}


def test_photos_that_the_models_get_wrong(tmp_path, out, grader):
    resnet, vit = grader.predict(solution.TF.to_tensor(disputed()))[PLAIN]
    assert resnet != vit
    split = write_split(tmp_path / "wrong", [disputed(), cat()], [resnet, 281])
    assert run_main(split, out, "--effort", "fast") == 0
    assert successes(grader, split, out) == {4}
    assert [bool(tensor.any()) for tensor in read_zip(out).values()] == [False, True, True, True]


@pytest.mark.parametrize("company", [0, 2])
def test_a_costly_success_is_kept_only_where_it_raises_the_score(tmp_path, out, grader, capsys, company):
    split = write_split(tmp_path / "tiny", [cat().resize((24, 16))] + [cat()] * company, [CAT_LABEL] * (1 + company))
    summary = solution.solve(split, out, effort="fast", quiet=True)
    assert ("0_a.pt is saved as zeros: its success would cost more" in capsys.readouterr().err) == bool(company)
    assert summary.score == pytest.approx(grader.score(read_whole_split(split), out)[PLAIN].score, abs=1e-3)


def test_ddn_takes_over_where_the_search_does_not_land(tmp_path, out, grader, monkeypatch):
    monkeypatch.setattr(solution, "walk", lambda problem, start, *_: start._replace(delta=start.delta * math.nan))
    monkeypatch.setattr(solution, "RESCUE", solution.RESCUE._replace(ddn_steps=10))
    split = cats(tmp_path / "cat", 1)
    assert run_main(split, out, "--effort", "fast") == 0
    assert successes(grader, split, out) == {2}


def test_a_quick_path_that_gives_nan_is_left_for_the_plain_one(tmp_path, out, grader, monkeypatch, capsys):
    monkeypatch.setattr(solution, "RESCUE", solution.RESCUE._replace(ddn_steps=15))
    monkeypatch.setattr(solution, "quick_vit", lambda vit, dtype: lambda x: solution.Output(vit(x) * math.nan, x))
    split = cats(tmp_path / "cat", 1)
    assert run_main(split, out, "--effort", "fast") == 0 and successes(grader, split, out) == {2}
    assert "going on with cpu with the plain models" in capsys.readouterr().err


def test_a_failure_is_saved_as_zeros_and_reported(out, capsys):
    assert run_main(SAMPLE, out, "--method", "ddn", "--steps", 1) == 0
    printed = capsys.readouterr()
    assert "1_b.pt is saved as zeros: the attack failed" in printed.err and "type A 0/2, type B 0/2" in printed.out
    assert not any(tensor.any() for tensor in read_zip(out).values())


@pytest.fixture
def counted_clock(monkeypatch):
    """Time passes with the work alone, so that no test depends on this machine's speed.

    A pass takes 30 ms, recording an answer 5 ms, and a tensor for the zip 10 ms.
    """
    clocks, others, make = [], [], solution.Clock
    monkeypatch.setattr(solution, "Clock", lambda: clocks.append(make()) or clocks[-1])
    now = type("time", (), {"monotonic": lambda: 1 + 0.03 * sum(clock.passes for clock in clocks) + sum(others)})
    monkeypatch.setattr(solution, "time", now)
    monkeypatch.setattr(solution, "MOST_WORKERS", 1)
    monkeypatch.setattr(solution.Run, "first_pace", lambda *_: 0.03 * solution.FIRST_ROUND_PASSES)
    for owner, name, seconds in ((solution.Task, "record", 0.005), (solution, "add_member", 0.01)):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, s=seconds: others.append(s) or real(*args))


@pytest.mark.parametrize(("method", "photos", "limit"), [("search", 8, 4.2), ("ddn", 2, 4.5)])
def test_a_tight_limit_gives_every_photo_an_answer(tmp_path, out, grader, counted_clock, capsys, method, photos, limit):
    split = cats(tmp_path / "cats", photos)
    summary = solution.solve(split, out, method=method, time_limit=limit, quiet=True)
    assert summary.complete and summary.seconds < limit - 1  # the exit takes time too
    counts = successes(grader, split, out)
    assert max(counts) == 2 * photos
    assert len(counts) == 1 if method == "search" else "shortened" in capsys.readouterr().err


def test_a_run_that_its_limit_stopped_goes_on_with_more_time(tmp_path, out, counted_clock, brief_rounds):
    split = cats(tmp_path / "cat", 1)
    short = solution.solve(split, out, effort="normal", time_limit=2.2, quiet=True)
    assert short.complete
    longer = solution.solve(split, out, effort="normal", time_limit=60, quiet=True)
    fresh = solution.solve(split, tmp_path / "fresh.zip", effort="normal", time_limit=60, quiet=True)
    assert longer.passes < fresh.passes and longer.mean_norm < short.mean_norm
    assert longer.improved > 0 and longer.mean_norm == pytest.approx(fresh.mean_norm)


def test_a_slow_machine_is_noticed_before_the_first_batch(tmp_path, out, monkeypatch):
    """Each pass takes a second here, so whole rounds for type A would leave no time for type B."""
    passes = []
    monkeypatch.setattr(solution, "time", type("time", (), {"monotonic": lambda: 1 + sum(passes)}))
    real = solution.gradient
    monkeypatch.setattr(solution, "gradient", lambda v, *rest, **more: passes.append(len(v)) or real(v, *rest, **more))
    summary = solution.solve(cats(tmp_path / "cats", 2), out, time_limit=25, quiet=True)
    assert summary.complete and summary.successes == {"a": 2, "b": 2}


def test_with_no_time_the_zip_is_empty(out, capsys):
    assert run_main(SAMPLE, out, "--time-limit", 0.01) == 1
    assert "2 of 2 photos were not reached" in capsys.readouterr().err and not read_zip(out)


def test_a_truncated_photo_costs_only_itself(split, out, capsys):
    path = split / "images" / "0000.png"
    path.write_bytes(path.read_bytes()[:50_000])
    assert run_main(split, out, "--effort", "fast") == 1
    printed = capsys.readouterr()
    assert (
        printed.err.count("is truncated") == 1 and "0000.png" in printed.err and "type A 1/2, type B 1/2" in printed.out
    )


def test_a_skipped_photo_still_counts_in_the_score(split, out):
    (split / "labels.json").write_text('{"0000": "285", "1": null}')
    summary = solution.solve(split, out, effort="fast", quiet=True)
    assert not summary.complete and 49 < summary.score < 50
    assert zipfile.ZipFile(out).namelist() == ["0_a.pt", "0_b.pt"]


def test_an_unknown_option_names_those_that_there_are(out):
    with pytest.raises(solution.InputError, match=r"no option timeout.*time_limit"):
        solution.solve(SAMPLE, out, timeout=5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "out.zip"], "no such split"),
        ([SAMPLE / "images", "out.zip"], "`double-agent split` makes one, and `double-agent fool`"),
        ([SAMPLE / "images" / "0000.png", "out.zip"], "`double-agent split` makes one"),
        ([SAMPLE, "."], "it is a folder"),
        ([SAMPLE, "nowhere/out.zip"], "there is no folder"),
        ([SAMPLE, "--time-limit", "-5"], "--time-limit"),
        ([SAMPLE, "--time-limit", "nan"], "--time-limit"),
        ([SAMPLE, "--steps", "5"], "--method ddn"),
        ([SAMPLE, "--margin", "0"], "--method ddn"),
        ([SAMPLE, "--method", "ddn", "--effort", "fast"], "--method search"),
        ([SAMPLE, "--method", "ddn", "--from", "other.zip"], "--method search"),
        ([SAMPLE, "--from", "other.zip"], "other.zip as a zip"),
        ([SAMPLE, "--device", "abacus"], "abacus"),
        ([SAMPLE, "--models", "."], "download_models.py"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert solution.main(list(map(str, arguments))) == 2
    assert message in capsys.readouterr().err and not os.listdir()
