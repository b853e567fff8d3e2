"""Signals, kills, full disks, rival runs and torchrun: nothing is lost."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, SAMPLE, cats, earlier_zip, python, read_zip, run_main, same_tensors, successes

from double_agent import solution

pytestmark = pytest.mark.usefixtures("prepared")


def launch_until_saved(split, out):
    command = [sys.executable, ROOT / "solution.py", split, out, "--quiet", "--effort", "fast", "--time-limit", "inf"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not list(out.parent.glob(f"{out.name}.work/*.answer")):
        assert process.poll() is None
        time.sleep(0.01)
    return process


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return cats(tmp_path_factory.mktemp("many"), 2 * solution.ROOM["cpu"] + 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_spares_the_earlier_zip_and_goes_on(many, out, number, monkeypatch, two_threads):
    earlier = earlier_zip(out)
    process = launch_until_saved(many, out)
    process.send_signal(number)
    errors = process.communicate()[1]
    saved, rows = len(list(out.parent.glob("out.zip.work/*.answer"))), 2 * len(os.listdir(many / "images"))
    assert out.read_bytes() == earlier and 0 < saved < rows
    if number != signal.SIGKILL:
        assert process.returncode == 1 and "out.zip is left as it was" in errors
        assert sum(bool(tensor.any()) for tensor in read_zip(out.with_name("out.partial.zip")).values()) == saved

    attacked, read = [], solution.TF.pil_to_tensor  # each attack reads its photo once
    monkeypatch.setattr(solution.TF, "pil_to_tensor", lambda image: attacked.append(image) or read(image))
    out.unlink()
    assert run_main(many, out, "--effort", "fast") == 0
    assert len(attacked) == rows - saved and all(tensor.any() for tensor in read_zip(out).values())
    assert not out.with_name("out.zip.work").exists()


@pytest.mark.parametrize("change", ["nothing", "limit", "photo", "label", "number", "function", "damage"])
def test_only_work_on_the_same_inputs_by_the_same_code_is_reused(tmp_path, out, monkeypatch, change):
    split = cats(tmp_path / "cat", 1)
    monkeypatch.setattr(solution.Work, "finish", lambda self, done: None)
    solution.solve(split, out, effort="fast", quiet=True)
    if change == "photo":
        (split / "images" / "0000.png").write_bytes((SAMPLE / "images" / "0000.png").read_bytes())
    if change == "label":
        (split / "labels.json").write_text('{"0": 281}')
    if change == "number":
        monkeypatch.setattr(solution, "NEAR", 0.1)
    if change == "function":
        monkeypatch.setattr(solution, "best_of", lambda starts, number: starts[:number])
    for path in tmp_path.glob("out.zip.work/*.answer") if change == "damage" else ():
        path.write_bytes(path.read_bytes()[:1000])
    summary = solution.solve(split, out, effort="fast", time_limit=500 if change == "limit" else None, quiet=True)
    assert (summary.passes == 0) == (change in ("nothing", "limit")) and summary.successes == {"a": 1, "b": 1}


def failing(real, error, times, when=lambda *_: True):
    """`real`, but for the first few calls that `when` picks."""
    left = [error] * times

    def call(*arguments, **options):
        if left and when(*arguments):
            raise left.pop()
        return real(*arguments, **options)

    return call


@pytest.mark.parametrize(
    "fault", ["no locks", "a virus scanner", "a file in the folder's place", "the folder vanishes"]
)
def test_no_fault_of_the_lock_or_the_work_folder_costs_the_zip(out, solved, monkeypatch, fault):
    if fault == "no locks":
        monkeypatch.setattr("fcntl.flock", failing(None, OSError(errno.ENOLCK, "No locks available"), 100))
    elif fault == "a virus scanner":
        monkeypatch.setattr(Path, "replace", failing(Path.replace, PermissionError(), 1, lambda _, to: to == out))
    elif fault == "the folder vanishes":
        conclude = solution.conclude
        monkeypatch.setattr(solution, "conclude", lambda *args: shutil.rmtree(args[2].folder) or conclude(*args))
    else:
        out.with_name("out.zip.work").write_text("mine")
    assert run_main(SAMPLE, out, "--effort", "fast") == 0 and same_tensors(out, solved.path)


@pytest.mark.parametrize("reads_before", range(1, 4))
def test_an_answer_that_cannot_be_read_back_is_never_a_success(tmp_path, out, grader, monkeypatch, reads_before):
    split, reads = cats(tmp_path / "cat", 1), itertools.count(1)
    monkeypatch.setattr(solution, "HELD_BYTES", 0)
    chosen = lambda path: path.suffix == ".answer" and path.exists() and next(reads) == reads_before  # noqa: E731
    monkeypatch.setattr(Path, "read_bytes", failing(Path.read_bytes, OSError(), 1, chosen))
    summary = solution.solve(split, out, effort="fast", quiet=True)
    assert not summary.complete and successes(grader, split, out) == {sum(summary.successes.values())} == {1}
    again = solution.solve(split, out, effort="fast", quiet=True)
    assert again.complete and again.path == out and successes(grader, split, out) == {2}


@pytest.mark.parametrize("log", ["broken", "closed", "full"])
def test_no_fault_of_the_log_costs_the_zip(tmp_path, out, log):
    split, (reader, writer) = cats(tmp_path / "cat", 1), os.pipe()
    if log == "broken":
        os.close(reader)
    if log == "full":
        os.set_blocking(writer, False)
        os.write(writer, bytes(1 << 20))
        os.set_blocking(writer, True)
    command = [sys.executable, ROOT / "solution.py", split, out, "--effort", "fast"]
    close = (lambda: os.closerange(1, 3)) if log == "closed" else None
    assert subprocess.run(command, stdout=writer, stderr=writer, preexec_fn=close, timeout=200).returncode == 0
    assert all(tensor.any() for tensor in read_zip(out).values())


def test_a_full_disk_spares_the_earlier_zip_and_the_work(out, solved):
    """A limit on file size stands for the full disk: each answer fits, and the zip does not."""
    earlier = earlier_zip(out)
    limited = (
        "import resource, solution; resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000,) * 2); exit(solution.main())"
    )
    done = python("-c", limited, SAMPLE, out, "--effort", "fast", "--quiet", cwd=ROOT)
    assert done.returncode == 2 and f"cannot write {out}" in done.stderr and "Traceback" not in done.stderr
    assert out.read_bytes() == earlier
    assert solution.solve(SAMPLE, out, effort="fast", quiet=True).passes == 0 and same_tensors(out, solved.path)


def test_a_second_run_on_one_output_is_refused(out, capsys):
    with solution.Work(out.with_name("out.zip.work")) as work:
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


def test_two_ranks_write_whole_zips_time_after_time_and_agree_on_a_bad_photo(tmp_path, grader):
    good, bad = cats(tmp_path / "good", 3), cats(tmp_path / "bad", 2)
    (bad / "images" / "0001.png").write_bytes((bad / "images" / "0001.png").read_bytes()[:20_000])
    script = tmp_path / "thrice.py"
    script.write_text(
        "import os, sys, time; sys.path.insert(0, '.'); import solution\n"
        "real = solution.run_search\n"
        "solution.run_search = lambda *args: time.sleep(2 * int(os.environ['RANK'])) or real(*args)\n"
        "for split, out in zip(sys.argv[1::2], sys.argv[2::2]): solution.solve(split, out, effort='fast', quiet=True)"
    )
    done = torchrun(script, bad, tmp_path / "bad.zip", good, tmp_path / "1.zip", good, tmp_path / "2.zip")
    assert done.returncode == 0 and done.stdout.count("score:") == 3
    assert successes(grader, good, tmp_path / "1.zip") == {6} and same_tensors(tmp_path / "1.zip", tmp_path / "2.zip")
    assert "truncated" in done.stderr and "stopped" not in done.stderr and not list(tmp_path.glob("*.work"))


def test_a_dead_rank_spares_the_earlier_zip(tmp_path, out):
    earlier = earlier_zip(out)
    script = tmp_path / "dying.py"
    script.write_text(
        "import os, sys; sys.path.insert(0, '.'); import solution\n"
        "if os.environ['RANK'] == '1': solution.Team.gather = lambda *_: os.kill(os.getpid(), 9)\n"
        "sys.exit(solution.main())"
    )
    assert torchrun(script, SAMPLE, out, "--effort", "fast", "--quiet").returncode != 0
    assert out.read_bytes() == earlier and len(list(tmp_path.glob("out.zip.work/*.answer"))) >= 2


def test_two_ranks_write_one_token_study(tmp_path):
    done = torchrun(
        "-m", "double_agent", "tokens", SAMPLE, "--model", "resnet18.tv_in1k", "--budget", 40, "--out", tmp_path
    )
    assert done.returncode == 0 and done.stdout.count("wrote") == 1
    assert len((tmp_path / "attacks.csv").read_text().splitlines()) == 3
