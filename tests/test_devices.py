"""Faults of a device cost speed and not score, and nothing else is passed off as one."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, python

from double_agent import solution
from double_agent.solution import CPU, Clock, Crew, Engine, InputError

Item = namedtuple("Item", ["number", "places"], defaults=[1])
GPU = torch.device("meta")


def run(job, items, *room_on):
    done = []

    def recorded(engine, batch):
        job(engine, batch)
        done.append((engine, [item.number for item in batch]))

    with Crew(GPU, Clock(), *room_on) as crew:
        return crew.run([(recorded, batch) for batch in crew.pack(list(items))]), done, crew


def test_on_the_stand_in_gpu():
    done = python("-m", "pytest", "-q", "-n", 0, "-p", "no:cacheprovider", "tests/on_standin.py", cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_a_batch_is_as_large_as_its_padding():
    _, done, _ = run(lambda *_: None, [*map(Item, range(60)), Item(60, places=4), Item(61, places=100)])
    assert [len(batch) for _, batch in done] == [60, 1, 1]


def test_the_last_batches_shrink_so_that_the_workers_end_together(two_threads):
    with Crew(CPU, Clock()) as crew:
        assert [len(batch) for batch in crew.pack([Item(number) for number in range(20)])] == [4, 4, 4, 4, 2, 1, 1]


def test_a_lack_of_memory_is_met_once_for_each_size():
    tried = []

    def job(engine, batch):
        tried.append(len(batch))
        if len(batch) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    faults, _, crew = run(job, map(Item, range(128)))
    assert tried == [64, 32] + [16] * 8 and not faults and crew.engines[0] == Engine(GPU, quick=True)


def test_only_the_photo_that_is_too_large_leaves_the_gpu():
    def job(engine, batch):
        if engine.device == GPU and batch[0].places > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    _, done, _ = run(job, [Item(0, places=100), Item(1)])
    assert done == [(Engine(CPU, True), [0]), (Engine(GPU, True), [1])]


@pytest.mark.parametrize(("room_on", "size"), [(solution.usual_room, 4), (lambda _: 2, 2), (lambda _: 8, 8)])
def test_a_broken_gpu_hands_over_in_the_cpus_batches_or_the_users(capsys, room_on, size):
    def job(engine, batch):
        if engine.device == GPU:
            raise RuntimeError("no kernel image is available")

    faults, done, _ = run(job, map(Item, range(64)), room_on)
    assert [number for _, batch in done for number in batch] == list(range(64)) and not faults
    assert max(len(batch) for _, batch in done) == size and capsys.readouterr().err.count("path: no kernel image") == 1


@pytest.mark.parametrize(("error", "ours"), [(InputError("truncated"), False), (KeyError("oops"), True)])
def test_one_items_fault_costs_only_itself_and_is_called_by_its_name(error, ours):
    def job(engine, batch):
        if Item(3) in batch:
            raise error

    ((item, reason),), done, crew = run(job, map(Item, range(8)))
    assert item == Item(3) and ("in our code" in reason) == ("Traceback" in reason) == ours
    assert sum(len(batch) for _, batch in done) == 7 and crew.engines[0] == Engine(GPU, quick=True)


def test_a_gpu_that_cannot_start_is_left_for_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1) @ torch.ones(2))
    assert solution.pick_device(None) == CPU and "going on with the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "chosen"), [(None, [1]), ("cuda", [1]), ("cuda:0", [])])
def test_each_rank_takes_its_own_gpu(monkeypatch, name, chosen):
    calls = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    for factory in ("empty", "zeros"):
        monkeypatch.setattr(torch, factory, lambda *_, device: SimpleNamespace(device=torch.device(device)))
    device = solution.pick_device(name)
    assert calls == chosen
    with Crew(device, Clock()) as crew:
        crew.run([(lambda *_: calls.append("work"), [Item(0)])])
    assert calls == [*chosen, device, "work"]


def test_true_fp32_leaves_torchs_settings_as_they_were():
    script = """
import torch
from double_agent import disagree
from double_agent.solution import convolutions_in
def state():
    seen = [torch.backends.cudnn.allow_tf32]
    for top in ("ieee", "none"):
        torch.backends.fp32_precision = top
        seen += [torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision]
    return seen
before = state()
with convolutions_in("ieee"):
    with convolutions_in("tf32"):
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
disagree(torch.nn.Linear(4, 2), None, torch.rand(1, 4), [0])
assert state() == before
"""
    done = python("-c", script, cwd=ROOT)
    assert done.returncode == 0, done.stderr
