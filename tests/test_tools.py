"""The commands around the solver: split, report, bench and notebook."""

import json
import os
import re

import nbformat
import pytest
import torch
from helpers import CAT, SAMPLE, cat, cats, disputed, python, read_zip, successes, write_zip
from PIL import Image

from double_agent.cli import main
from double_agent.contest import bench
from double_agent.contest.grader import read_whole_split
from double_agent.contest.report import pictures
from double_agent.contest.report.page import points_lost
from double_agent.solution import read_pixels

pytestmark = pytest.mark.usefixtures("weights")


def test_split_makes_photos_upright_and_8_bit(tmp_path, capsys):
    photos, out, exif = tmp_path / "photos", tmp_path / "split", Image.Exif()
    (photos / "more").mkdir(parents=True)
    exif[0x0112] = 6
    cat().rotate(90, expand=True).save(photos / "a turned.png", exif=exif)
    camera = Image.open(SAMPLE / "images" / "0001.png")
    camera.convert("I").point(lambda value: value * 257).convert("I;16").save(photos / "more" / "deep.png")
    disputed().save(photos / "disputed.png")
    (photos / ".DS_Store").touch()
    (photos / "broken.jpg").touch()
    assert main(["split", str(photos), str(out)]) == 1
    errors = capsys.readouterr().err
    assert "disputed.png: ResNet-18 says" in errors and "broken.jpg" in errors and "DS_Store" not in errors
    for made, original in zip(read_whole_split(out), read_whole_split(SAMPLE), strict=True):
        assert made.label == original.label and torch.equal(read_pixels(made.path), read_pixels(original.path))
    assert json.loads((out / "sources.json").read_text()) == {"0": "a turned.png", "1": "more/deep.png"}
    assert main(["split", str(photos), str(out)]) == 2


def test_the_report_puts_failures_first_and_keeps_names_as_text(tmp_path, solved, grader):
    tensors = read_zip(solved.path)
    del tensors["1_b.pt"]
    path, page = write_zip(tmp_path / "<img src=x>{{7*7}}.zip", tensors), tmp_path / "report.html"
    assert main(["report", str(SAMPLE), str(path), "--out", str(page)]) == 0
    html = page.read_text()
    assert re.findall("<h3>(.*)</h3>", html) == ["Photo 1: tripod (872)", "Photo 0: Egyptian cat (285)"]
    assert "&lt;img src=x&gt;{{7*7}}.zip" in html and "missing; counts as zeros" in html
    assert set(re.findall('src="(.{5})', html)) == {"data:"}
    card = grader.score(read_whole_split(SAMPLE), path)["fp32"]
    lost = points_lost(card)
    assert lost["b"][0] == 25 and card.score + sum(lost["a"] + lost["b"]) == pytest.approx(100)


def test_energy_goes_to_the_token_that_sees_it():
    delta = torch.zeros(3, 512, 768)
    delta[0, 32 + 2 * 32 + 16, 160 + 5 * 32 + 16], delta[0, 0, 0] = 3, 1  # the second is outside the crop
    energy = pictures.token_energy(delta)
    assert energy[2, 5] == pytest.approx(0.9) and energy.sum() == pytest.approx(0.9)
    assert pictures.visible_square(256, 512) == {"top": 6.25, "height": 87.5, "left": 28.12, "width": 43.75}


def test_bench_compares_rows_from_one_run(capsys, monkeypatch):
    monkeypatch.setitem(bench.SOLVER_ROWS, "ddn", bench.PUBLISHED_DDN | {"steps": 10})
    assert main(["bench", str(SAMPLE), "--limit", "1", "--rows", "offset", "ddn"]) == 0
    header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines())
    rows = {line[1]: dict(zip(header, line, strict=True)) for line in lines}
    assert [row["Successes"] for row in rows.values()] == ["0/2", "2/2"]
    assert float(rows["offset"]["m"]) == pytest.approx(
        2e-4 * float(read_pixels(CAT).float().mean()) / 255 / 405_900**0.5, rel=0.01
    )
    assert rows["ddn"]["m / DDN"] == "1.000"
    assert float(rows["offset"]["m / DDN"]) == pytest.approx(float(rows["offset"]["m"]) / float(rows["ddn"]["m"]), 0.05)
    assert 4 * 10 <= int(rows["ddn"]["Passes a photo"]) < 4 * 10 + 10


def test_the_notebook_runs_as_the_grader_runs_it(tmp_path, grader):
    split, folder = cats(tmp_path / "hidden", 1), tmp_path / "run"
    (split / "labels.json").write_text('{"0": 285, "1": 5}')  # the second photo is missing
    folder.mkdir()
    assert main(["notebook", str(folder / "solution.ipynb")]) == 0
    notebook = nbformat.read(folder / "solution.ipynb", 4)
    nbformat.validate(notebook)
    assert [cell.cell_type for cell in notebook.cells] == ["markdown", "code"] * (len(notebook.cells) // 2)
    assert "make_submission_zip" in notebook.cells[-1].source  # or the organisers' evaluator hides the score
    assert (folder / "solution.ipynb").stat().st_size < 10**6
    notebook.cells.insert(-1, nbformat.v4.new_code_cell('EFFORTS["best"] = 1'))  # the later rounds take long
    nbformat.write(notebook, folder / "solution.ipynb")
    environment = os.environ | {"DATA_DIR": str(tmp_path), "TEST_SPLIT": "hidden", "HF_HUB_OFFLINE": "1"}
    done = python("-m", "nbconvert", "--to", "notebook", "--execute", "solution.ipynb", cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    (split / "labels.json").write_text('{"0": 285}')
    assert successes(grader, split, folder / "submission.zip") == {2}
