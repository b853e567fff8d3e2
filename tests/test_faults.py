"""Signals, kills, full disks, rival runs and torchrun: nothing is lost."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import (
    ROOT,
    SAMPLE,
    cats,
    norms_of,
    python,
    read_zip,
    rows_of,
    run_main,
    same_tensors,
    successes,
    write_zip,
)

from double_agent import solution

pytestmark = pytest.mark.usefixtures("prepared")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_a_whole_zip_and_the_next_goes_on(tmp_path, out, number, grader, brief_rounds):
    """As under `| tee`, whose reader Ctrl-C stops too."""
    split = cats(tmp_path / "cat", 1)
    command = [sys.executable, ROOT / "solution.py", split, out, "--time-limit", "inf"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while not (out.exists() and all(norms_of(out).values())):
            assert process.poll() is None
            time.sleep(0.01)
        process.stdout.close()
        process.send_signal(number)
    assert process.returncode != 0 and successes(grader, split, out) == {2}

    first = norms_of(out)
    out.with_name(".out.zip.draft").write_text("half a zip")
    assert run_main(split, out, "--effort", "normal") == 0
    assert all(norm <= first[name] for name, norm in norms_of(out).items())
    assert sorted(os.listdir(tmp_path)) == ["cat", "out.zip"]


def test_an_interrupted_first_round_is_written_and_not_done_again(tmp_path, out, monkeypatch):
    split, plays, play = cats(tmp_path / "cat", 1), [], solution.Run.play

    def playing(run, plan, engine, tasks):
        play(run, plan, engine, tasks)
        plays.append(tasks[0].kind)
        run.clock.interrupted = len(plays) == 1

    monkeypatch.setattr(solution.Run, "play", playing)
    assert run_main(split, out, "--effort", "fast") == 1
    assert [norm > 0 for norm in norms_of(out).values()] == [True, False]
    assert run_main(split, out, "--effort", "fast") == 0 and plays == ["a", "b"]


def test_saving_takes_its_share_of_the_time_and_outlasts_a_full_disk(monkeypatch, capsys):
    now, saves = [0.0], []
    monkeypatch.setattr(solution, "time", type("time", (), {"monotonic": lambda: now[0]}))

    def save():
        now[0] += 2
        saves.append(now[0])
        if len(saves) == 2:
            raise OSError("no space left")

    saver = solution.Saver(save, seconds=1)
    while now[0] < 1000:
        now[0] += 1
        saver.now_and_then()
    assert 0.01 < 2 * len(saves) / now[0] < 0.03 and "no space left" in capsys.readouterr().err


def test_a_folder_with_no_locks_will_do(out, solved, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert run_main(SAMPLE, out, "--effort", "fast") == 0 and same_tensors(out, solved.path)
    assert os.listdir(out.parent) == ["out.zip"]


def test_closed_streams_do_not_cost_the_zip(tmp_path, out):
    command = [sys.executable, ROOT / "solution.py", cats(tmp_path / "cat", 1), out, "--effort", "fast"]
    assert subprocess.run(command, preexec_fn=lambda: os.closerange(1, 3), timeout=200).returncode == 0
    assert all(norms_of(out).values())


def test_a_full_disk_spares_the_earlier_zip(out, solved):
    """A limit on file size stands for the full disk."""
    earlier = write_zip(out, {"0_a.pt": read_zip(solved.path)["0_a.pt"]}).read_bytes()
    limited = (
        "import resource, solution; resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000,) * 2); exit(solution.main())"
    )
    done = python("-c", limited, SAMPLE, out, "--effort", "fast", "--quiet", cwd=ROOT)
    assert done.returncode == 2 and f"error: cannot write {out}" in done.stderr and "Traceback" not in done.stderr
    assert out.read_bytes() == earlier and os.listdir(out.parent) == ["out.zip"]


def test_a_second_run_on_one_output_is_refused(out, capsys):
    with solution.Team(out, solution.Clock()):
        assert [run_main(SAMPLE, out) for _ in range(2)] == [2, 2]
    assert "another run" in capsys.readouterr().err and not os.listdir(out.parent)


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
        "real = solution.run_rounds\n"
        "solution.run_rounds = lambda *args: time.sleep(2 * int(os.environ['RANK'])) or real(*args)\n"
        "for split, out in zip(sys.argv[1::2], sys.argv[2::2]): solution.solve(split, out, effort='fast', quiet=True)"
    )
    done = torchrun(script, bad, tmp_path / "bad.zip", good, tmp_path / "1.zip", good, tmp_path / "2.zip")
    assert done.returncode == 0 and done.stdout.count("score:") == 3
    assert successes(grader, good, tmp_path / "1.zip") == {6} and same_tensors(tmp_path / "1.zip", tmp_path / "2.zip")
    assert "truncated" in done.stderr and done.stdout.count("type A 3/3, type B 3/3") == 2
    assert not list(tmp_path.glob(".*"))


def test_a_dead_rank_costs_only_its_latest_improvements(tmp_path, out, grader):
    """Rank 1 dies as soon as both have saved their first answers, which are all that the zip can have of it."""
    script = tmp_path / "dying.py"
    script.write_text(
        "import os, sys, time, zipfile; sys.path.insert(0, '.'); import solution\n"
        "save = solution.Run.save\n"
        "def dying(run, out, *more):\n"
        "    save(run, out, *more)\n"
        "    while len(zipfile.ZipFile(out).namelist()) < 4: time.sleep(0.1)\n"
        "    os.kill(os.getpid(), 9)\n"
        "if os.environ['RANK'] == '1': solution.Run.save = dying\n"
        "solution.SAVING_SHARE = 1e-9\n"
        "sys.exit(solution.main())"
    )
    done = torchrun(script, SAMPLE, out, "--time-limit", "inf", "--quiet")
    assert done.returncode != 0 and "1 of 2 photos were not reached" in done.stderr
    assert successes(grader, SAMPLE, out) == {4} and not list(tmp_path.glob(".*"))


def test_two_ranks_write_one_table_for_each_study(tmp_path):
    shared = [str(SAMPLE), "--model", "resnet18.tv_in1k", "--out"]
    commands = [
        ["tokens", *shared, str(tmp_path / "tokens"), "--budget", "40"],
        ["robustness", *shared, str(tmp_path / "norms"), "--effort", "fast"],
    ]
    script = tmp_path / "both.py"
    script.write_text(
        f"import sys; sys.path.insert(0, '.'); from double_agent.cli import main; sys.exit(sum(map(main, {commands})))"
    )
    done = torchrun(script)
    assert done.returncode == 0 and done.stdout.count("wrote") == 2 and "0/2" in done.stdout
    assert [row["broken"] for row in rows_of(tmp_path / "tokens" / "attacks.csv")] == ["1", "1"]
    assert [0 < float(row["norm"]) < 1 for row in rows_of(tmp_path / "norms" / "norms.csv")] == [True, True]
