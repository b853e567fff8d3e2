"""Whole runs with the real weights, judged by the evaluator."""

import itertools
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

import solution
from double_agent.scoring import PLAIN, read_whole_split


def test_the_sample_is_solved_in_all_three_arithmetics(solved, grader):
    assert successes(grader, SAMPLE, solved.path) == [4, 4, 4]
    card = grader.score(read_whole_split(SAMPLE), solved.path)[PLAIN]
    assert solved.score == pytest.approx(card.score, abs=1e-4) and solved.score > 98
    assert solved.complete and not solved.fp32_only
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
def test_the_callers_mode_changes_nothing(mode, out, solved):
    threads = torch.get_num_threads()
    with mode():
        solution.solve(SAMPLE, out, effort="fast", quiet=True)
    assert same_tensors(out, solved.path) and torch.get_num_threads() == threads


def test_more_effort_gives_smaller_answers(tmp_path, out, grader):
    split = cats(tmp_path / "cat", 1)
    runs = [solution.solve(split, out, effort=effort, time_limit=math.inf, quiet=True) for effort in solution.EFFORTS]
    assert runs[0].mean_norm > runs[1].mean_norm > runs[2].mean_norm
    assert successes(grader, split, out) == [2, 2, 2]


def test_odd_sizes_and_saturated_photos(tmp_path, out, grader):
    images = [cat().resize(size) for size in [(256, 256), (257, 256), (61, 47), (1900, 240), (4000, 3000)]]
    images += [Image.new("RGB", (300, 300), "white"), cat().point(lambda value: 255 * (value > 110))]
    labels = [grader.predict(solution.TF.to_tensor(image))[PLAIN][0] for image in images]
    split = write_split(tmp_path / "odd", images, labels)
    assert run_main(split, out, "--effort", "fast") == 0
    assert successes(grader, split, out) == [14, 14, 14]


def test_photos_that_the_models_get_wrong(tmp_path, out, grader):
    resnet, vit = grader.predict(solution.TF.to_tensor(disputed()))[PLAIN]
    assert resnet != vit
    split = write_split(tmp_path / "wrong", [disputed(), cat()], [resnet, 281])
    assert run_main(split, out, "--effort", "fast") == 0
    assert successes(grader, split, out) == [4, 4, 4]
    assert [bool(tensor.any()) for tensor in read_zip(out).values()] == [False, True, True, True]


def test_a_success_that_costs_more_than_it_earns_is_saved_as_zeros(tmp_path, out, capsys):
    split = write_split(tmp_path / "tiny", [cat().resize((24, 16))], [CAT_LABEL])
    summary = solution.solve(split, out, effort="fast", quiet=True)
    assert "0_a.pt is saved as zeros: its success would cost more score than it earns" in capsys.readouterr().err
    assert summary.successes["a"] == 0 and not read_zip(out)["0_a.pt"].any()


def test_ddn_takes_over_where_the_search_does_not_land(tmp_path, out, grader, monkeypatch):
    land, calls = solution.land, itertools.count()
    monkeypatch.setattr(
        solution, "land", lambda p, delta, *rest: land(p, delta, *rest) if next(calls) else (delta, 0 * p.ids)
    )
    split = cats(tmp_path / "cat", 1)
    assert run_main(split, out, "--effort", "fast") == 0
    assert successes(grader, split, out) == [2, 2, 2]


def test_a_failure_is_saved_as_zeros_and_reported(out, capsys):
    assert run_main(SAMPLE, out, "--method", "ddn", "--steps", 1) == 0
    printed = capsys.readouterr()
    assert "1_b.pt is saved as zeros: the attack failed" in printed.err and "type A 0/2, type B 0/2" in printed.out
    assert not any(tensor.any() for tensor in read_zip(out).values())


@pytest.fixture
def counted_clock(monkeypatch):
    """Time that passes with the model passes alone, at 30 ms each, so that no test depends on this machine's speed."""
    clocks, post = [], solution.Clock
    monkeypatch.setattr(solution, "Clock", lambda deadline: clocks.append(post(deadline)) or clocks[0])
    now = type("time", (), {"monotonic": lambda: 1 + 0.03 * sum(clock.passes for clock in clocks)})
    monkeypatch.setattr(solution, "time", now)
    monkeypatch.setattr(solution, "count_workers", lambda device: 1)


@pytest.mark.parametrize("method", ["search", "ddn"])
def test_a_tight_limit_gives_every_photo_an_answer(tmp_path, out, grader, counted_clock, capsys, method):
    split = cats(tmp_path / "cats", 8)
    summary = solution.solve(split, out, method=method, time_limit=6.5 if method == "search" else 14, quiet=True)
    assert summary.complete and summary.seconds < (6.5 if method == "search" else 14)
    plain, *imitated = successes(grader, split, out)
    assert plain == 16 and min(imitated) >= 16 - summary.fp32_only
    assert summary.fp32_only if method == "search" else "shortened" in capsys.readouterr().err


def test_with_no_time_the_zip_holds_zeros(out, capsys):
    assert run_main(SAMPLE, out, "--time-limit", 0.01) == 1
    assert "2 of 2 photos were not reached" in capsys.readouterr().err and len(read_zip(out)) == 4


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


def test_running_out_of_memory_shrinks_the_batch_and_costs_one_photo(tmp_path, out, monkeypatch):
    search_round = solution.search_round

    def short_of_memory(problem, *rest):
        if len(problem.ids) > 2 or 872 in problem.labels:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return search_round(problem, *rest)

    monkeypatch.setattr(solution, "search_round", short_of_memory)
    split = write_split(tmp_path / "split", [cat()] * 4, [285, 285, 872, 285])
    summary = solution.solve(split, out, effort="fast", quiet=True)
    assert summary.successes == {"a": 3, "b": 3} and summary.missed == {2} and not summary.complete


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "out.zip"], "no such split"),
        ([".", "out.zip"], "labels.json"),
        ([SAMPLE, "."], "it is a folder"),
        ([SAMPLE, "nowhere/out.zip"], "cannot write"),
        ([SAMPLE, "--time-limit", "-5"], "--time-limit"),
        ([SAMPLE, "--time-limit", "nan"], "--time-limit"),
        ([SAMPLE, "--steps", "5"], "--method ddn"),
        ([SAMPLE, "--margin", "0"], "--method ddn"),
        ([SAMPLE, "--method", "ddn", "--effort", "fast"], "--method search"),
        ([SAMPLE, "--device", "abacus"], "abacus"),
        ([SAMPLE, "--models", "."], "download_models.py"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert solution.main(list(map(str, arguments))) == 2
    assert message in capsys.readouterr().err and not os.listdir()
