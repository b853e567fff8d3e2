"""`double-agent robustness`, beside the library's search on the same crops."""

import helpers
import pytest
import torch
from helpers import checkpoint

from double_agent import disagree
from double_agent.cli import main
from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import read_photos
from double_agent.robustness import attack
from double_agent.solution import Task

FAILED = Task(0, ())


@pytest.fixture
def specs(tmp_path):
    """Two small models, and a photo of the cat in each of their three classes. So each model gets one right."""
    for name in ("owl", "cat", "=dog"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        helpers.cat().save(tmp_path / "photos" / name / "1.png", compress_level=1)
    return checkpoint(tmp_path, "test_vit"), checkpoint(tmp_path, "test_convnext")


@pytest.fixture
def study(tmp_path, specs):
    def run(*options, models=specs[:1]):
        arguments = [tmp_path / "photos", "--out", tmp_path / "out", "--quiet", "--effort", "fast", *options]
        return main(["robustness", *map(str, arguments), *(f"--model={spec}" for spec in models)])

    return run


def rows_of(tmp_path):
    return helpers.rows_of(tmp_path / "out" / "norms.csv")


def test_norms_are_at_the_models_input_and_the_summary_states_the_method(tmp_path, specs, study, capsys):
    assert study("--eps", 1e-4, 1000, models=specs) == 0
    printed = capsys.readouterr().out
    samples = read_photos(tmp_path / "photos", 3).samples
    for spec in specs:
        victim = Victim.parse(spec)
        crops = torch.stack([victim.crop(sample.image()) for sample in samples])
        expected = disagree(Network(victim), None, crops, [0, 1, 2], effort="fast").norms
        rows = [row for row in rows_of(tmp_path) if row["model"] == spec]
        assert [float(row["norm"]) for row in rows] == pytest.approx(expected.tolist(), rel=0.05)
        assert [row["clean_correct"] == "1" for row in rows] == (expected > 0).tolist()
        (line,) = (line for line in printed.splitlines() if spec in line)
        size, photos, clean, typical, near, far = (cell.strip() for cell in line.split("|")[2:-1])
        assert (size, photos, clean, near, far) == ("160 x 160", "3", *["33.3 [6.1, 79.2]"] * 2, "0.0 [0.0, 56.1]")
        assert float(typical) == pytest.approx(float(expected.max()), rel=0.05)
    summary = (tmp_path / "out" / "summary.md").read_text()
    for fact in (rows[0]["weights"], "crop_pct: 0.95", 'effort: "fast"', "eps: [0.0001, 1000.0]", 'timm: "1.'):
        assert fact in summary
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"norms.csv", "summary.md", "accuracy.png"}


def test_a_later_run_does_only_what_is_missing_and_no_norm_grows(tmp_path, specs, study, monkeypatch):
    assert study() == 0
    earlier = [row | {"note": "mine"} for row in rows_of(tmp_path)]
    helpers.write_rows(tmp_path / "out" / "norms.csv", earlier)
    searched = []
    monkeypatch.setattr(attack, "search", lambda problem, effort, *_: searched.append(effort) or [FAILED])
    assert study("--eps", 2) == 0 and rows_of(tmp_path) == earlier and not searched
    assert study("--effort", "best", models=specs) == 0 and searched == ["best"] * 2
    rows = rows_of(tmp_path)
    assert [(row["norm"], row["note"]) for row in rows[:3]] == [(row["norm"], "mine") for row in earlier]
    assert sorted(row["norm"] for row in rows[3:]) == ["0", "0", "inf"]


@pytest.mark.parametrize("cell", ["NaN", "-1", "", "#N/A"])
def test_a_cell_that_is_no_norm_is_measured_again(tmp_path, study, cell):
    assert study() == 0
    earlier = rows_of(tmp_path)
    helpers.write_rows(tmp_path / "out" / "norms.csv", [row | {"norm": cell} for row in earlier])
    assert study() == 0 and [row["norm"] for row in rows_of(tmp_path)] == [row["norm"] for row in earlier]


def test_a_search_that_is_cut_short_leaves_no_row(tmp_path, study, monkeypatch):
    monkeypatch.setattr(attack, "search", lambda problem, *_: setattr(problem.clock, "interrupted", True) or [FAILED])
    assert study() == 2 and not (tmp_path / "out" / "norms.csv").exists()


@pytest.mark.parametrize("name", ["norms.csv", "summary.md", "accuracy.png"])
def test_the_users_own_files_are_spared(tmp_path, study, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert study() == 2 and (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("eps", ["0", "nan", "inf"])
def test_a_bad_eps(study, capsys, eps):
    assert study("--eps", eps) == 2 and "--eps" in capsys.readouterr().err
