"""`double-agent tokens`, from the command to its files."""

import csv
import shutil

import pytest
import timm
import torch
import torchvision.transforms.functional as TF
from helpers import CAT, SAMPLE, checkpoint
from PIL import Image

from double_agent import solution
from double_agent.cli import main
from double_agent.inputs.models import RESNET_18, Victim
from double_agent.tokens import attack, cli, paper, study
from double_agent.tokens.batch import Threat
from double_agent.tokens.results import wilson

pytestmark = pytest.mark.usefixtures("weights")
VIT = cli.DEFAULT_MODELS[1]


def tokens(out, *options, split=SAMPLE):
    return main(["tokens", str(split), "--out", str(out), "--quiet", *map(str, options)])


def rows_of(out):
    with (out / "attacks.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_saved_images_break_timms_own_pipeline(tmp_path, two_threads):
    assert tokens(tmp_path, "--budget", 5, 2, "--fewest", "--save-images") == 0
    rows = rows_of(tmp_path)
    assert len(rows) == 8 and {row["model"] for row in rows} == set(cli.DEFAULT_MODELS)
    for name in cli.DEFAULT_MODELS:
        model = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        for row in (row for row in rows if row["model"] == name):
            clean = transform(Image.open(SAMPLE / row["source"]).convert("RGB"))
            for path, most in ((row["image"], row["tokens"]), (row["fewest_image"], row["fewest"])):
                image = transform.transforms[-1](TF.to_tensor(Image.open(tmp_path / path)))
                assert (image != clean).view(3, 14, 16, 14, 16).any(4).any(2).any(0).sum() <= int(most)
                assert model(image[None]).argmax() != int(row["label"])
                assert path != row["image"] or row["led_to"].endswith(f"({model(image[None]).argmax()})")
    assert {row["model"]: row["course"] for row in rows} == {RESNET_18: "sieve", VIT: "attention"}
    assert all(row["passes"] == "0" and row["broken"] == "1" for row in rows if row["budget"] == "5")
    assert {path.name for path in tmp_path.iterdir()} == {
        "attacks.csv",
        "images",
        "summary.md",
        "budget.png",
        "patch_size.png",
        "examples.png",
    }


@pytest.fixture
def threshold(monkeypatch):
    """A stand-in attack that breaks any photo at 11 tokens or more. Gives the list of the budgets tried."""
    tried = []

    def stand_in(model, images, labels, budgets, threat, *_):
        tried.append(int(budgets[0]))
        changed = threat.spread(torch.arange(threat.patches(224, 224)) < (budgets * (budgets >= 11))[:, None], 224)
        return attack.TokenResult(torch.where(changed, 1 - images, images), budgets > 0, budgets >= 11, budgets * 0 + 7)

    monkeypatch.setattr(study, "attack_batch", stand_in)
    return tried


def test_fewest_doubles_and_bisects(tmp_path, threshold):
    assert tokens(tmp_path, "--model", VIT, "--fewest", "--limit", 1, "--save-images") == 0
    (row,) = rows_of(tmp_path)
    assert threshold == [1, 2, 4, 8, 16, 12, 10, 11]
    assert (row["broken"], row["image"], row["fewest"], row["fewest_passes"]) == ("0", "", "11", "49")


def test_an_interrupted_study_goes_on_and_spares_earlier_results(tmp_path, threshold, monkeypatch):
    options, save = ("--model", VIT, "--limit", 1, "--patch", 16, 8, "--batch-size", 1), study.Work.save
    assert tokens(tmp_path, *options) == 0
    earlier = (tmp_path / "attacks.csv").read_text()
    monkeypatch.setattr(solution, "MOST_WORKERS", 1)
    with monkeypatch.context() as patch:
        clock = solution.Clock()
        patch.setattr(cli, "Clock", lambda: clock)
        patch.setattr(study.Work, "save", lambda *what: (save(*what), setattr(clock, "interrupted", True)))
        assert tokens(tmp_path, *options) == 1
    assert (tmp_path / "attacks.csv").read_text() == earlier and len(rows_of(tmp_path / "partial")) == 1
    assert tokens(tmp_path, *options) == 0
    assert len(rows_of(tmp_path)) == 2 and len(threshold) == 2 + 2


def test_a_study_never_takes_the_place_of_one_that_it_does_not_cover(tmp_path, threshold, capsys):
    assert tokens(tmp_path, "--model", VIT, "--fewest") == 0
    earlier, attacks = rows_of(tmp_path), len(threshold)
    for options in (["--model", "resnet18.tv_in1k", "--fewest"], ["--model", VIT, "--fewest", "--limit", 1], []):
        assert tokens(tmp_path, *options) == 2 and "another --out" in capsys.readouterr().err
    assert rows_of(tmp_path) == earlier and len(threshold) == attacks
    assert tokens(tmp_path, "--model", VIT, "--fewest", "--budget", 1, 2) == 0 and len(rows_of(tmp_path)) == 4


@pytest.mark.parametrize("name", ["attacks.csv", "budget.png", "summary.md"])
def test_a_study_spares_the_users_own_files(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert tokens(tmp_path) == 2 and (tmp_path / name).read_text() == "mine"


def test_a_plain_folder_is_said_to_lack_labels(tmp_path, capsys):
    assert tokens(tmp_path, split=SAMPLE / "images") == 2 and "have no labels" in capsys.readouterr().err


def test_the_papers_study_names_a_missing_model_and_goes_on(tmp_path, threshold, monkeypatch, capsys):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **_: create("resnet10t") if name == "resnet50.ram_in1k" else 1 / 0
    )
    assert tokens(tmp_path, "--study", "paper", "--limit", 1) == 1
    printed = capsys.readouterr()
    assert all(name in printed.err for name in paper.PRINTED if name != "resnet50")
    table = {
        cells[2]: cells[3:6] for line in printed.out.splitlines() if (cells := [c.strip() for c in line.split("|")])[2:]
    }
    assert table["Experiment"] == ["The paper's figure", "paper --unclipped", "race"]
    assert table["256 pixels"] == ["13.95", "0.0 [0.0, 79.3]", "0.0 [0.0, 79.3]"]
    assert table["5 tokens, 1 grey level"] == ["31.22", "100.0 [20.7, 100.0]", "100.0 [20.7, 100.0]"]


def test_a_local_checkpoint_and_unclipped_figures(tmp_path, weights, capsys):
    spec = f"resnet18.tv_in1k={weights / 'resnet18.pth'}"
    assert tokens(tmp_path, "--model", spec, "--method", "paper", "--unclipped", "--budget", 40, "--save-images") == 0
    assert {(row["unclipped"], row["broken"], row["image"]) for row in rows_of(tmp_path)} == {("1", "1", "")}
    assert "paper --unclipped" in capsys.readouterr().out


def test_a_checkpoint_of_nan_never_looks_robust(tmp_path, weights, capsys):
    state = torch.load(weights / "resnet18.pth")
    torch.save(state | {"fc.bias": state["fc.bias"] * torch.nan}, tmp_path / "nan.pth")
    assert tokens(tmp_path / "out", "--model", f"resnet18.tv_in1k={tmp_path / 'nan.pth'}") == 2
    assert "not finite" in capsys.readouterr().err


def test_a_checkpoint_with_classes_of_its_own(tmp_path):
    for name in ("owl", "cat", "=dog"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        shutil.copy(CAT, tmp_path / "photos" / name)
    options = "--model", checkpoint(tmp_path, "test_vit"), "--budget", 20
    assert tokens(tmp_path / "out", *options, split=tmp_path / "photos") == 0
    rows = rows_of(tmp_path / "out")
    assert [row["label"] for row in rows] == ["0", "1", "2"] and sum(int(row["clean_correct"]) for row in rows) == 1
    assert {row["led_to"] for row in rows} <= {"'=dog (0)", "cat (1)", "owl (2)"}


def test_a_plain_run_on_one_of_the_papers_models_shows_and_saves_its_figure(tmp_path, threshold, monkeypatch, capsys):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **_: create("resnet10t"))
    assert tokens(tmp_path, "--model", "resnet50", "--budget", 2) == 0
    assert "| 4.65 " in capsys.readouterr().out and "| 4.65 " in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", VIT, "--model", "resnet17"], "unknown model resnet17"),
        (["--model", "resnet18.nothing"], "unknown model"),
        (["--model", "vit_tiny_patch16_224.augreg_in21k"], "21,843 classes"),
        (["--model", "resnet18=missing.pth"], "missing.pth"),
        (["--patch", 5], "does not divide"),
        (["--budget", 197], "196 tokens"),
        (["--model", "vit_base_patch16_384", "--budget", 193], "579 is above its 576"),
    ],
)
def test_refusals(tmp_path, capsys, options, message):
    assert tokens(tmp_path / "out", *options) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_papers_step_and_the_interval():
    victims = [Victim.parse(name) for name in ("resnet50", "resnet101d", VIT)]
    assert [paper.step_for(victim, Threat()) for victim in victims] == [0.2, 0.1, 0.1]
    steps = {
        experiment.linf: paper.step_for(victims[2], experiment.series_key("paper")[1])
        for experiment in paper.EXPERIMENTS
    }
    assert steps == {None: 0.1, 1: 0.01}
    assert wilson(10, 100) == pytest.approx((5.52, 17.44), abs=0.01)
