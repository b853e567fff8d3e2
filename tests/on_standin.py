"""Every command and function on the stand-in GPU. test_devices.py runs this file in a process of its own."""

import gc
import math
import re

import pytest
import standin
import torch
from helpers import BRIEF_ROUNDS, CAT_LABEL, SAMPLE, brief, cat, cats, linear, rows_of, successes, write_split

from double_agent import Contest, disagree, solution, token_attack
from double_agent.cli import main
from double_agent.inputs.tensors import to_levels
from double_agent.pair import rounds
from double_agent.pair.outward import Leg

pytestmark = pytest.mark.usefixtures("weights")


@pytest.fixture(autouse=True)
def like_cuda(monkeypatch):
    """With bfloat16, on a CPU that has it to compute with."""
    native = solution.has_bfloat16(solution.CPU)
    monkeypatch.setattr(solution, "has_bfloat16", lambda device: native)
    gc.collect()
    yield
    standin.reset()


def solve(split, out, **options):
    return solution.solve(split, out, **{"effort": "fast", "time_limit": math.inf, "device": "standin"} | options)


@pytest.mark.usefixtures("two_threads")
def test_every_kind_of_round_runs_on_one_thread_and_the_graders_own_call_confirms(tmp_path, out, grader, monkeypatch):
    monkeypatch.setattr(
        solution, "ROUNDS", {kind: [brief(p, 1) for p in plans] for kind, plans in BRIEF_ROUNDS.items()}
    )
    split = cats(tmp_path / "cat", 1)
    assert solve(split, out, effort="best").device == "standin:0" and successes(grader, split, out) == {2}
    assert len({thread for thread, *_ in standin.convolutions}) == 1
    in_tf32 = [(shape[0], plain) for _, shape, plain, precision in standin.convolutions if precision == "tf32"]
    assert set(in_tf32) == {(1, True)} and len(in_tf32) >= 2 * (20 + 1)


def test_no_step_waits_for_the_host_once_for_each_row(tmp_path, models):
    engine = solution.Engine(standin.DEVICE, quick=True)
    agents, waits = solution.make_roles(models, engine)["a"], []
    plan = brief(solution.ROUNDS["a"][0], 1)._replace(slack=2, sinks=range(1), probe_steps=2, blocks=range(12))
    for rows in (2, 3):
        standin.reset()
        batch = solution.Batch(
            [solution.graders_window(solution.TF.pil_to_tensor(cat()))] * rows, engine.device, engine.dtype
        )
        problem = solution.pose(*agents, batch, torch.tensor([CAT_LABEL] * rows).to(engine.device), solution.Clock())
        assert solution.search_round(problem, plan, [solution.Answer()] * rows)[0].norm < math.inf
        waits.append(standin.counts["waits"])
    assert waits[0] == waits[1] > 0


@pytest.mark.parametrize(
    ("kernel", "device"),
    [(standin.aten.pixel_unshuffle.default, "standin:0 with the plain models"), (standin.aten.topk.default, "cpu")],
)
def test_a_missing_kernel_costs_speed_and_not_score(tmp_path, out, grader, capsys, kernel, device):
    standin.broken.add(kernel)
    split = cats(tmp_path / "cat", 1)
    summary = solve(split, out)
    assert summary.complete and summary.device == device and successes(grader, split, out) == {2}
    errors = capsys.readouterr().err
    assert (
        errors.count("going on with") == 1
        and "has no kernel" in errors
        and "giving up" not in errors
        and "solving on standin" in errors
    )


def test_too_little_memory_shrinks_the_batch_and_then_leaves_the_device(tmp_path, out, grader):
    split = cats(tmp_path / "cats", 2)
    solve(split, tmp_path / "free.zip")
    gc.collect()
    standin.memory["limit"] = standin.memory["peak"] - 20e6
    standin.convolutions.clear()
    assert solve(split, out).device == "standin:0" and successes(grader, split, out) == {4}
    assert [shape[0] for _, shape, _, precision in standin.convolutions if precision == "ieee"][-1] < 2
    standin.memory["limit"] = 1e6
    summary = solve(cats(tmp_path / "cat", 1), tmp_path / "none.zip")
    assert summary.device == "cpu" and summary.successes == {"a": 1, "b": 1}


def test_it_divides_as_cuda_does_and_our_levels_do_not_show_it():
    levels = torch.arange(256.0)
    assert ((levels.to(standin.DEVICE) / 255).cpu() != levels / 255).sum() == 126
    assert torch.equal(to_levels(levels.to(standin.DEVICE) / 255).cpu(), levels / 255)


def test_the_other_commands_give_the_cpus_results(tmp_path, solved, capsys):
    one = write_split(tmp_path / "one", [cat()], [CAT_LABEL])

    def results(device):
        out = tmp_path / device
        out.mkdir()
        for command in (
            ["solve", one, out / "ddn.zip", "--method", "ddn", "--steps", 4, "--time-limit", "inf"],
            ["evaluate", one, solved.path, "--tf32"],
            ["report", one, out / "ddn.zip", "--out", out / "report.html"],
            ["fool", one, "--out", out / "fool", "--effort", "fast"],
            ["split", SAMPLE / "images", out / "split"],
            ["tokens", one, "--out", out / "tokens", "--budget", 40, "--method", "race", "paper", "--save-images"],
            ["robustness", one, "--out", out / "norms", "--effort", "fast", "--model", "resnet18.tv_in1k"],
        ):
            standin.reset()
            assert main([*map(str, command), "--device", device]) == 0
            assert bool(standin.convolutions) == (device == "standin")
        printed = capsys.readouterr()
        assert "warning: going on" not in printed.err
        (fooled,) = rows_of(out / "fool" / "results.csv")
        return {
            "scores": [float(score) for score in re.findall(r"score: ([\d.]+)", printed.out)],
            "labels": (out / "split" / "labels.json").read_text(),
            "tokens": [(row["broken"], row["changed"]) for row in rows_of(out / "tokens" / "attacks.csv")],
            "fooled": float(fooled["norm"]),
            "norms": [float(row["norm"]) for row in rows_of(out / "norms" / "norms.csv")],
        }

    cpu, gpu = results("cpu"), results("standin")
    assert cpu["tokens"] == gpu["tokens"] == [("1", "40")] * 4 and cpu["labels"] == gpu["labels"]
    assert gpu["scores"] == pytest.approx(cpu["scores"], abs=0.01) and len(cpu["scores"]) == 5
    assert gpu["fooled"] == pytest.approx(cpu["fooled"], rel=0.1) and cpu["fooled"] < 1
    assert gpu["norms"] == pytest.approx(cpu["norms"], abs=0.005) and len(cpu["norms"]) == 1


@pytest.mark.parametrize("command", ["evaluate", "split", "report"])
def test_a_device_with_no_kernels_is_left_for_the_cpu(tmp_path, solved, capsys, command):
    standin.broken.add(standin.aten.clamp.default)
    arguments = {
        "evaluate": [SAMPLE, solved.path],
        "split": [SAMPLE / "images", tmp_path / "split"],
        "report": [SAMPLE, solved.path, "--out", tmp_path / "report.html"],
    }
    assert main([command, *map(str, arguments[command]), "--device", "standin"]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("going on with the CPU") == 1
    assert ("2 of 2 photos" if command == "split" else f"score: {solved.score:.3f}") in printed.out


def test_the_benchmarks_baselines(tmp_path, out, grader):
    from double_agent.contest.baselines import run_baseline

    split = cats(tmp_path / "cat", 1)
    assert run_baseline("offset", split, out, None, "standin") == 0
    assert run_baseline("adam", split, out, None, "standin") > 0 and 2 in successes(grader, split, out)


def test_the_library_gives_the_cpus_results(monkeypatch):
    monkeypatch.setitem(rounds.RACES, rounds.WIDE, [rounds.Race((Leg(2, 2, noise=1), Leg(4, 4)), rivals=2)])

    def results(device):
        torch.manual_seed(0)
        fool, keep = (linear(torch.randn(4, 192), torch.zeros(4)).to(device) for _ in range(2))
        images = (torch.randint(256, (3, 3, 8, 8)) / 255).to(device)
        labels = fool(images).argmax(1).tolist()
        found = [disagree(fool, keep, images, labels, levels=levels) for levels in (None, 256)]
        broken = [token_attack(fool, images, labels, patch=4, budget=2, method=method) for method in ("race", "paper")]
        assert all(result.success.all() and result.norms.device == device for result in found)
        assert all(result.broken.all() for result in broken)
        return torch.stack([result.norms for result in found]).cpu(), [result.images.cpu() for result in broken]

    (cpu_norms, cpu_images), (gpu_norms, gpu_images) = results(solution.CPU), results(standin.DEVICE)
    assert all(map(torch.equal, cpu_images, gpu_images, strict=True))
    assert torch.allclose(cpu_norms, gpu_norms, atol=0.01)  # a GPU's answers have more to spare


def test_a_students_contest_gives_the_cpus_score(solved):
    contest = Contest(SAMPLE, device="standin")
    assert contest.vit(contest.image(contest.photos[0])).argmax().item() == CAT_LABEL
    assert contest.score(solved.path).score == pytest.approx(solved.score, abs=1e-4)
