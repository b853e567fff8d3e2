"""`double-agent tokens`, from the command to its files."""

import shutil

import helpers
import pytest
import timm
import torch
import torchvision.transforms.functional as TF
from helpers import CAT, SAMPLE, checkpoint
from PIL import Image

from double_agent.cli import main
from double_agent.inputs.models import RESNET_18, Victim
from double_agent.study.summary import wilson
from double_agent.tokens import attack, cli, paper, study
from double_agent.tokens.batch import Threat

pytestmark = pytest.mark.usefixtures("weights")
VIT = cli.DEFAULT_MODELS[1]


def tokens(out, *options, split=SAMPLE):
    return main(["tokens", str(split), "--out", str(out), "--quiet", *map(str, options)])


def rows_of(out):
    return helpers.rows_of(out / "attacks.csv")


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


def test_an_interrupted_study_goes_on(tmp_path, threshold, monkeypatch):
    options, run_batch = ("--model", VIT, "--limit", 1, "--patch", 16, 8), study.ModelStudy.run_batch
    with monkeypatch.context() as patch:
        patch.setattr(
            study.ModelStudy, "run_batch", lambda s, *a: (run_batch(s, *a), setattr(s.clock, "interrupted", 1))
        )
        assert tokens(tmp_path, *options) == 1 and len(rows_of(tmp_path)) == 1
    assert [tokens(tmp_path, *options) for _ in range(2)] == [0, 0]
    assert len(rows_of(tmp_path)) == len(threshold) == 2


@pytest.fixture
def small(tmp_path):
    """Three photos of one cat, in the classes of a small model, and the arguments for a study of them."""
    for name in ("owl", "cat", "dog"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        helpers.cat().resize((200 + ord(name[0]), 200)).save(tmp_path / "photos" / name / "1.png")
    spec = checkpoint(tmp_path, "test_vit")
    return lambda *more: tokens(tmp_path / "out", "--model", spec, "--budget", 20, *more, split=tmp_path / "photos")


def test_pictures_and_the_users_column_stay_and_rows_follow_their_photos(tmp_path, small):
    out = tmp_path / "out"
    assert small() == small("--save-images") == 0
    earlier = [row | {"note": "=mine"} for row in rows_of(out)]
    helpers.write_rows(out / "attacks.csv", earlier)
    pictures = [(out / row["image"]).read_bytes() for row in earlier]
    assert small() == 0 and rows_of(out) == earlier
    helpers.cat().save(tmp_path / "photos" / "cat" / "0.png")
    assert small("--save-images") == 0
    assert rows_of(out)[1:] == [row | {"index": str(int(row["index"]) + 1)} for row in earlier]
    assert [(out / row["image"]).read_bytes() for row in earlier] == pictures


def test_an_edited_photo_is_refused_and_new_weights_are_attacked_again(tmp_path, small, capsys):
    assert small() == 0
    earlier = rows_of(tmp_path / "out")
    state = torch.load(tmp_path / "test_vit.pth")
    torch.save(state | {"head.bias": torch.tensor([0, 0, 100.0])}, tmp_path / "test_vit.pth")
    assert small() == 0 and all(row["broken"] == "1" for row in earlier)
    assert [row["broken"] for row in rows_of(tmp_path / "out")] == ["1", "1", "0"]
    helpers.cat().save(tmp_path / "photos" / "dog" / "1.png")
    assert small() == 2 and "dog/1.png changed since" in capsys.readouterr().err


@pytest.mark.parametrize("columns", [16, 17], ids=["format 1", "format 2"])
def test_an_older_study_opens_whole_and_what_it_cannot_prove_is_attacked_again(tmp_path, small, columns):
    out = tmp_path / "out"
    assert small("--save-images") == 0
    today = rows_of(out)
    old = [{column: row[column] for column in list(row)[:columns]} | {"seconds": "77.0"} for row in today]
    old[0] |= {"broken": "0", "image": ""}  # as from a GPU, on which every break was thrown away
    helpers.write_rows(out / "attacks.csv", old)
    assert small() == 0
    redone, *proved = rows_of(out)
    assert redone["broken"] == "1" and proved == [row | {"seconds": "77.0"} for row in today[1:]]


@pytest.mark.parametrize(("saved_as", "opens"), [("a BOM and an empty row", True), ("semicolons", False)])
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, small, capsys, saved_as, opens):
    assert small() == 0
    table, earlier = tmp_path / "out" / "attacks.csv", rows_of(tmp_path / "out")
    if opens:
        table.write_bytes(b"\xef\xbb\xbf" + table.read_bytes() + b",,,\r\n")
        assert small() == 0 and rows_of(tmp_path / "out") == earlier
    else:
        helpers.write_rows(table, earlier, delimiter=";")
        assert small() == 2 and "separated by commas" in capsys.readouterr().err and b";" in table.read_bytes()


def test_a_study_never_takes_the_place_of_one_that_it_does_not_cover(tmp_path, threshold, capsys):
    assert tokens(tmp_path, "--model", VIT, "--fewest") == 0
    earlier, attacks = rows_of(tmp_path), len(threshold)
    for options in (
        ["--model", "resnet18.tv_in1k", "--fewest"],
        ["--model", VIT, "--fewest", "--limit", 1],
        ["--model", VIT],
    ):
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
