"""What the tests share. conftest.py loads it."""

import os
import shutil
from functools import lru_cache

import pytest
import torch
from helpers import BRIEF_ROUNDS, SAMPLE
from hypothesis import settings

from double_agent import solution
from double_agent.contest.download import download_models
from double_agent.contest.grader import IMITATIONS, Grader, mixes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The real weights, fetched once into the hub's cache, and named by MODELS_DIR for the tests that ask for them."""
    folder = tmp_path_factory.mktemp("models")
    download_models(folder)
    os.environ["MODELS_DIR"] = str(folder)
    return folder


@pytest.fixture
def two_threads(monkeypatch):
    """Here, and in the processes that the test starts."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


KEPT = {name: lru_cache(4)(getattr(solution, name)) for name in ("load_models", "make_agent")}


@pytest.fixture
def prepared(weights, monkeypatch):
    """The solver's models are loaded and rearranged once for many tests: that is half of a small run."""
    for name, kept in KEPT.items():
        monkeypatch.setattr(solution, name, kept)


@pytest.fixture
def brief_rounds(monkeypatch):
    monkeypatch.setattr(solution, "ROUNDS", BRIEF_ROUNDS)


@pytest.fixture(scope="session")
def models(weights):
    return solution.load_models(weights, torch.device("cpu"))


@pytest.fixture(scope="session")
def grader(weights):
    return Grader(weights, "cpu", **IMITATIONS, **mixes(1))


@pytest.fixture(scope="session")
def solved(weights, tmp_path_factory):
    """The summary of a fast run on the sample."""
    return solution.solve(SAMPLE, tmp_path_factory.mktemp("solved") / "out.zip", effort="fast", quiet=True)


@pytest.fixture
def split(tmp_path):
    """A copy of the sample that a test may change."""
    return shutil.copytree(SAMPLE, tmp_path / "my splït")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zip"
