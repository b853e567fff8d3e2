"""`double-agent fool`, judged from its files by timm's own transform."""

import csv
import shutil

import pytest
import timm
import torch
import torchvision.transforms.functional as TF
from helpers import CAT, cat, checkpoint, disputed
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from double_agent import solution
from double_agent.cli import main
from double_agent.inputs.models import RESNET_18, VIT_TINY, Victim
from double_agent.pair import levels
from double_agent.pair.fool import cli
from double_agent.pair.fool.canvas import AsSaved, Canvas


def fool(photos, out, *options):
    return main(["fool", str(photos), "--out", str(out), "--quiet", "--effort", "fast", *map(str, options)])


def rows_of(out):
    with (out / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def predict(spec, path):
    name, _, file = spec.partition("=")
    model = timm.create_model(name, **({"checkpoint_path": file, "num_classes": 3} if file else {"pretrained": True}))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return int(model.eval()(transform(Image.open(path).convert("RGB"))[None]).argmax())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The options for a plain attack on a small model with three classes."""
    return "--fool", checkpoint(tmp_path_factory.mktemp("small"), "test_vit"), "--keep", "none"


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, size in (("a.png", (180, 170)), ("b.jpg", (170, 200))):
        cat().resize(size).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def test_one_photo_fools_the_vit_and_keeps_resnet_as_a_file(tmp_path, weights, capsys):
    assert fool(CAT, tmp_path) == 0
    (row,) = rows_of(tmp_path)
    saved = tmp_path / row["image"]
    assert (row["source"], row["label"], row["success"]) == ("0000.png", "285", "1")
    assert predict(RESNET_18, saved) == 285 and row["keep_class"] == "Egyptian cat (285)"
    assert row["fool_class"].endswith(f"({predict(VIT_TINY, saved)})") and row["fool_class"] != row["keep_class"]
    change = TF.to_tensor(Image.open(saved)) - TF.to_tensor(cat())
    assert float(row["norm"]) == pytest.approx(float(change.norm()), rel=1e-3) and 0 < change.norm() < 1
    assert "Before" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"results.csv", "images", "accuracy.png", "examples.png"}


def test_a_photo_on_which_the_models_differ_is_named_and_left_out(tmp_path, weights, capsys):
    disputed().save(tmp_path / "blur.png")
    assert fool(tmp_path / "blur.png", tmp_path / "out") == 2
    assert "blur.png: vit_tiny" in capsys.readouterr().err


def test_two_models_with_other_input_sizes_and_classes_of_their_own(tmp_path):
    specs = checkpoint(tmp_path, "test_vit"), checkpoint(tmp_path, "vit_tiny_patch16_224")
    for name in ("ant", "bee", "cat"):
        (tmp_path / "photos" / name).mkdir(parents=True)
    cat().resize((230, 250)).save(tmp_path / "photos" / "bee" / "1.png")
    assert fool(tmp_path / "photos", tmp_path / "out", "--fool", specs[0], "--keep", specs[1]) == 0
    (row,) = rows_of(tmp_path / "out")
    fooled, kept = (predict(spec, tmp_path / "out" / row["image"]) for spec in specs)
    assert row["label_name"] == "bee (1)" and fooled != 1 == kept


def test_awkward_files_get_a_picture_each_and_names_stay_text(photos, tmp_path, small, capsys, two_threads):
    cat().resize((90, 60)).save(photos / "a.jpg")
    cat().resize((1100, 1030)).save(photos / "=SUM(A1) $x$.jpg")
    (photos / "broken.png").write_text("no")
    assert fool(photos, photos / "out", *small) == 1 and "broken.png" in capsys.readouterr().err
    rows = rows_of(photos / "out")
    assert [row["source"] for row in rows] == ["./=SUM(A1) $x$.jpg", "a.jpg", "a.png", "b.jpg"]
    assert len({row["image"] for row in rows}) == 4
    for row in rows:
        saved = photos / "out" / row["image"]
        assert Image.open(saved).size == Image.open(photos / row["source"]).size
        assert predict(small[1], saved) != int(row["label"]) == predict(small[1], photos / row["source"])


def test_a_stopped_run_goes_on(photos, tmp_path, small, monkeypatch):
    out, rounds, real = tmp_path / "out", [], levels.level_round
    monkeypatch.setattr(solution, "MOST_WORKERS", 1)
    monkeypatch.setattr(solution, "ROOM", {"cpu": 1})
    monkeypatch.setattr(levels, "level_round", lambda *args: rounds.append(1) or real(*args))
    first, save = solution.Clock(), solution.Work.save
    monkeypatch.setattr(solution.Work, "save", lambda *what: (save(*what), setattr(first, "interrupted", True)))
    with monkeypatch.context() as patch:
        clocks = [first, solution.Clock()]
        patch.setattr(cli, "Clock", lambda *_: clocks.pop(0))
        assert fool(photos, out, *small) == 1
    assert [(row["success"], bool(row["norm"])) for row in rows_of(out)] == [("1", True), ("", False)]
    rounds.clear()
    assert fool(photos, out, *small) == 0
    assert [row["success"] for row in rows_of(out)] == ["1", "1"] and len(rounds) == 1


def test_a_worse_run_spares_better_pictures_and_a_failure_is_infinite(photos, tmp_path, small, monkeypatch):
    assert fool(photos, tmp_path / "out", *small) == 0
    earlier = rows_of(tmp_path / "out")
    monkeypatch.setattr(levels, "level_round", lambda problem, plan, answers, *_: answers)
    assert fool(photos, tmp_path / "out", *small) == 0 and rows_of(tmp_path / "out") == earlier
    assert fool(photos, tmp_path / "other", *small) == 0
    assert {(row["success"], row["norm"], row["image"]) for row in rows_of(tmp_path / "other")} == {("0", "inf", "")}


@pytest.mark.parametrize("name", ["results.csv", "accuracy.png", "images/a.png"])
def test_the_users_own_files_are_spared(photos, tmp_path, small, name):
    (tmp_path / "out" / "images").mkdir(parents=True)
    shutil.copy(CAT, tmp_path / "out" / name)
    assert fool(photos, tmp_path / "out", *small) == 2 and (tmp_path / "out" / name).read_bytes() == CAT.read_bytes()


def test_results_for_other_photos_are_spared(photos, tmp_path, small, capsys):
    assert fool(photos / "a.png", tmp_path / "out", *small) == 0
    assert fool(photos / "b.jpg", tmp_path / "out", *small) == 2 and "another --out" in capsys.readouterr().err


def test_refusals(photos, tmp_path, small, capsys):
    for arguments, message in (
        ((tmp_path / "nowhere", tmp_path / "out", *small), "no photo or folder"),
        ((photos, photos, *small), "would mix"),
        ((photos, tmp_path / "out", "--fool", "resnet17"), "unknown model"),
        ((photos, tmp_path / "out", *small, "--keep", small[1]), "both fooled and kept"),
        ((photos, tmp_path / "out", *small, "--time-limit", 0), "--time-limit"),
    ):
        assert fool(*arguments) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@settings(max_examples=10)
@given(st.integers(40, 1300), st.integers(40, 1300), st.sampled_from(["test_vit", "convnext_tiny.in12k_ft_in1k_384"]))
def test_the_linear_view_is_timms_transform_but_for_its_rounding(width, height, name):
    image = cat().point(lambda value: 64 + value // 2).resize((width, height))
    canvas = Canvas([image], [Victim.parse(name), Victim.parse(RESNET_18)], solution.Engine(solution.CPU, quick=True))
    coarse = torch.randint(-40, 40, (1, 3, 9, 9), generator=torch.Generator().manual_seed(0)) / 255
    delta = torch.nn.functional.interpolate(coarse, (canvas.height, canvas.width)).flatten(1)
    only = torch.tensor([0])
    assert (canvas.quick_view(delta, only) - AsSaved(canvas).true_view(delta, only)).abs().max() < 2.5 / 255
