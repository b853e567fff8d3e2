"""Rankings, a student's own attack, and the lesson."""

import json
import re

import nbformat
import pytest
import torch
from helpers import ROOT, SAMPLE, read_zip, write_zip
from nbclient import NotebookClient

from double_agent import Contest
from double_agent.cli import main
from double_agent.contest import grader as scoring

pytestmark = pytest.mark.usefixtures("weights")


@pytest.fixture
def zips(tmp_path, solved):
    """The worst first: one lacks a tensor, and one has norms half as large again."""
    tensors = read_zip(solved.path)
    larger = write_zip(tmp_path / "<b>larger.zip", {name: 1.5 * tensor for name, tensor in tensors.items()})
    lacking = write_zip(tmp_path / "lacking.zip", {name: tensors[name] for name in ("0_a.pt", "0_b.pt", "1_a.pt")})
    return [str(lacking), str(larger), str(solved.path)]


def test_a_ranking_names_an_unreadable_zip_and_loads_the_models_once(zips, tmp_path, solved, capsys, monkeypatch):
    loads, load = [], scoring.load_models
    monkeypatch.setattr(scoring, "load_models", lambda *args: loads.append(1) or load(*args))
    (tmp_path / "junk.zip").write_text("junk")
    assert main(["evaluate", str(SAMPLE), str(tmp_path / "junk.zip"), *zips, str(tmp_path / "absent.zip")]) == 1
    printed = capsys.readouterr()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.out.splitlines()[2:5]]
    assert rows[0] == ["1", "out.zip", f"{solved.score:.3f}", "4/4", "1.00"]
    assert [(row[1], *row[3:]) for row in rows[1:]] == [
        (r"\<b>larger.zip", "4/4", "1.50"),
        ("lacking.zip", "3/4", "1.00"),
    ]
    assert "junk.zip" in printed.err and "absent.zip" in printed.err and len(loads) == 1


def test_a_ranking_in_json(zips, capsys):
    assert main(["evaluate", str(SAMPLE), *zips[1:], "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["ranking"]
    assert (first["name"], first["norm_ratio"], second["norm_ratio"]) == (zips[2], 1, pytest.approx(1.5, rel=1e-3))


def test_a_failure_names_its_miss_and_a_swap(solved, out, capsys):
    good = read_zip(solved.path)
    write_zip(out, {"0_a.pt": good["0_b.pt"], "0_b.pt": good["0_a.pt"], "1_b.pt": good["1_b.pt"]})
    assert main(["evaluate", str(SAMPLE), str(out)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ["swapped" in line for line in lines[:3]] == [True, True, False]
    miss = re.search(r"ViT-Tiny is still right by (.*) logits: it says tripod \(872\)", lines[2])
    contest = Contest(SAMPLE)
    first, second = contest.vit(contest.image(contest.photos[1])).topk(2).values
    assert float(miss[1]) == pytest.approx(float(first - second), rel=0.01)


def test_a_report_shows_where_each_zip_lost_its_points(zips, tmp_path):
    assert main(["report", str(SAMPLE), *zips, "--out", str(tmp_path / "page.html")]) == 0
    html = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;larger.zip" in html and "<b>larger" not in html
    camera = re.search(r'href="#photo-1".*', html)[0]
    assert [cell.startswith("B failed: 25.") for cell in re.findall("<td.*?>(.*?)</td>", camera)] == [0, 0, 1]
    norms = re.search(r'tripod \(872\)</th><td class="b">B</td>(.*)', html)[1]
    best, larger = re.fullmatch(
        r'<td class="best">(.*)</td><td>(.*)</td><td class="failed">failed</td></tr>', norms
    ).groups()
    assert float(larger) == pytest.approx(1.5 * float(best), rel=0.01)


def test_a_students_zip_is_checked_as_it_is_written_and_spares_other_files(out, solved):
    contest = Contest(SAMPLE)
    for attack, message in (
        (lambda image, label: image, "two tensors"),
        (lambda image, label: (image, contest.view(image)), "0_b.pt"),
    ):
        with pytest.raises(ValueError, match=message):
            contest.write_zip(out, attack)
    assert not out.exists()
    for value in (0, 1):
        contest.write_zip(out, lambda image, label, value=value: [torch.full_like(image, value)] * 2)
    assert all(tensor.all() for tensor in read_zip(out).values())
    with pytest.raises(Exception, match="left as it is"):
        contest.write_zip(solved.path, lambda image, label: (image, image))


def pictures_in(cells):
    return ["image/jpeg" in str(cell.get("outputs")) for cell in cells]


def test_the_lesson_runs_and_ships_with_its_pictures(monkeypatch):
    """With fewer of DDN's steps, a shorter search and a coarser slice."""
    path = ROOT / "docs" / "lesson.ipynb"
    lesson = nbformat.read(path, 4)
    nbformat.validate(lesson)
    code = [cell for cell in lesson.cells if cell.cell_type == "code"]
    shipped = pictures_in(code)
    code[0].source += '\nDDN_STEPS, EFFORT, GRID = 4, "fast", 3'
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(lesson, resources={"metadata": {"path": ROOT / "docs"}}).execute()
    assert pictures_in(code) == shipped and sum(shipped) >= 10 and path.stat().st_size < 1e6
    printed = "".join(output.get("text", "") for cell in code for output in cell.outputs)
    scores = dict(re.findall(r"(\w+).zip +\| ([\d.]+) ", printed))
    assert float(scores["mine"]) > max(float(scores["ddn"]), float(scores["full"]) - 0.2)
