"""Signals, kills, full disks, rival runs and torchrun: nothing is lost."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT, SAMPLE, cats, python, read_zip, run_main, same_tensors, successes

import solution


def launch_until_saved(split, out):
    command = [sys.executable, ROOT / "solution.py", split, out, "--quiet", "--effort", "fast", "--time-limit", "inf"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not list(out.parent.glob(f"{out.name}.work/*.pt")):
        assert process.poll() is None
        time.sleep(0.01)
    return process


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return cats(tmp_path_factory.mktemp("many"), 4 * solution.count_workers(solution.pick_device("cpu")) + 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_spares_the_earlier_zip_and_goes_on(many, out, number, monkeypatch):
    out.write_bytes(b"earlier")
    process = launch_until_saved(many, out)
    process.send_signal(number)
    errors = process.communicate()[1]
    saved, rows = len(list(out.parent.glob("out.zip.work/*.pt"))), 2 * len(os.listdir(many / "images"))
    assert out.read_bytes() == b"earlier" and 0 < saved < rows
    if number != signal.SIGKILL:
        assert process.returncode == 1 and "out.partial.zip" in errors
        assert sum(bool(tensor.any()) for tensor in read_zip(out.with_name("out.partial.zip")).values()) == saved

    attacked, search_round = [], solution.search_round
    monkeypatch.setattr(solution, "search_round", lambda p, *rest: attacked.extend(p.ids) or search_round(p, *rest))
    assert run_main(many, out, "--effort", "fast") == 0
    assert len(attacked) == rows - saved and all(tensor.any() for tensor in read_zip(out).values())
    assert not out.with_name("out.zip.work").exists()


@pytest.mark.parametrize("change", ["nothing", "photo", "label", "settings", "damage"])
def test_only_work_on_the_same_inputs_is_reused(tmp_path, out, monkeypatch, change):
    split = cats(tmp_path / "cat", 1)
    monkeypatch.setattr(solution.Work, "clear", lambda self: None)
    solution.solve(split, out, effort="fast", quiet=True)
    if change == "photo":
        (split / "images" / "0000.png").write_bytes((SAMPLE / "images" / "0000.png").read_bytes())
    if change == "label":
        (split / "labels.json").write_text('{"0": 281}')
    for path in tmp_path.glob("out.zip.work/*.pt") if change == "damage" else ():
        path.write_bytes(path.read_bytes()[:1000])
    summary = solution.solve(split, out, effort="fast", time_limit=500 if change == "settings" else None, quiet=True)
    assert (summary.passes == 0) == (change == "nothing") and summary.successes == {"a": 1, "b": 1}


def test_a_full_disk_spares_the_earlier_zip_and_the_work(out, solved):
    """A limit on file size stands for the full disk: each answer fits, and the zip does not."""
    out.write_bytes(b"earlier")
    limited = (
        "import resource, solution; resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000,) * 2); exit(solution.main())"
    )
    done = python("-c", limited, SAMPLE, out, "--effort", "fast", "--quiet", cwd=ROOT)
    assert done.returncode == 2 and f"cannot write {out}" in done.stderr and "Traceback" not in done.stderr
    assert out.read_bytes() == b"earlier"
    assert solution.solve(SAMPLE, out, effort="fast", quiet=True).passes == 0 and same_tensors(out, solved.path)


def test_a_second_run_on_one_output_is_refused(out, capsys):
    with solution.Work(out.with_name("out.zip.work"), solution.Clock()) as work:
        work.save("answer", {"delta": 1})
        assert run_main(SAMPLE, out) == 2
        assert work.load("answer") == {"delta": 1}
    assert "another run" in capsys.readouterr().err and not out.exists()


def torchrun(*arguments):
    options = (
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    return python("-m", "torch.distributed.run", *options, *arguments, cwd=ROOT)


def test_two_ranks_write_one_zip(tmp_path, out, grader):
    split = cats(tmp_path / "cats", 3)
    done = torchrun("solution.py", split, out, "--effort", "fast", "--quiet")
    assert done.returncode == 0 and done.stdout.count("score:") == 1
    assert successes(grader, split, out) == [6, 6, 6] and sorted(os.listdir(tmp_path)) == ["cats", "out.zip"]


def test_a_dead_rank_spares_the_earlier_zip(tmp_path, out):
    out.write_bytes(b"earlier")
    script = tmp_path / "dying.py"
    script.write_text(
        "import os, sys; sys.path.insert(0, '.'); import solution\n"
        "if os.environ['RANK'] == '1': solution.Work.meet = lambda self: os.kill(os.getpid(), 9)\n"
        "sys.exit(solution.main())"
    )
    assert torchrun(script, SAMPLE, out, "--effort", "fast", "--quiet").returncode != 0
    assert out.read_bytes() == b"earlier" and len(list(tmp_path.glob("out.zip.work/1_*.pt"))) == 2


def test_two_ranks_write_one_token_study(tmp_path):
    done = torchrun(
        "-m", "double_agent", "tokens", SAMPLE, "--model", "resnet18.tv_in1k", "--budget", 40, "--out", tmp_path
    )
    assert done.returncode == 0 and done.stdout.count("wrote") == 1
    assert len((tmp_path / "attacks.csv").read_text().splitlines()) == 3
