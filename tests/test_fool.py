"""`double-agent fool`, judged from its files by timm's own transform."""

import os
import shutil

import helpers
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
from double_agent.pair.fool.canvas import AsSaved, Canvas, Sheet


def fool(photos, out, *options):
    return main(["fool", str(photos), "--out", str(out), "--quiet", "--effort", "fast", *map(str, options)])


def rows_of(out):
    return helpers.rows_of(out / "results.csv")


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
    assert {path.name for path in tmp_path.iterdir()} == {"results.csv", "images", "examples.png"}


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


def test_a_stopped_run_goes_on_and_a_finished_one_does_nothing(photos, tmp_path, small, monkeypatch):
    out, rounds, real = tmp_path / "out", [], levels.level_round

    def level_round(problem, *more):
        rounds.append(len(problem.ids))
        problem.clock.interrupted = len(rounds) == 2
        return real(problem, *more)

    monkeypatch.setattr(solution, "ROOM", {"cpu": 1})
    monkeypatch.setattr(levels, "level_round", level_round)
    assert fool(photos, out, *small) == 1
    assert [(row["success"], bool(row["norm"])) for row in rows_of(out)] == [("1", True), ("", False)]
    assert [fool(photos, out, *small) for _ in range(2)] == [0, 0]
    assert [row["success"] for row in rows_of(out)] == ["1", "1"] and rounds == [1, 1, 1]


def test_more_effort_starts_from_the_pictures_and_a_failure_is_infinite(photos, tmp_path, small, monkeypatch):
    assert fool(photos, tmp_path / "out", *small) == 0
    earlier, starts = [row["norm"] for row in rows_of(tmp_path / "out")], []
    monkeypatch.setattr(levels, "level_round", lambda problem, plan, answers, *_: starts.extend(answers) or answers)
    assert fool(photos, tmp_path / "out", *small, "--effort", "normal") == 0
    assert [row["norm"] for row in rows_of(tmp_path / "out")] == earlier
    assert [float(answer.delta.norm()) for answer in starts] == pytest.approx(list(map(float, earlier)), rel=1e-4)
    assert fool(photos, tmp_path / "other", *small) == 0
    assert {(row["success"], row["norm"], row["image"]) for row in rows_of(tmp_path / "other")} == {("0", "inf", "")}


def as_format_2(out):
    rows = [{column: row[column] for column in list(row)[:12]} for row in rows_of(out)]
    helpers.write_rows(out / "results.csv", rows)


@pytest.mark.parametrize("old", [False, True], ids=["today's", "format 2"])
def test_an_edited_photo_is_named_and_the_run_refused(photos, tmp_path, small, capsys, old):
    out = tmp_path / "out"
    assert fool(photos, out, *small) == 0
    as_format_2(out) if old else None
    before = (out / "results.csv").read_bytes()
    redacted = Image.open(photos / "a.png")
    redacted.paste("black", (0, 0, 4, 4))
    redacted.save(photos / "a.png")
    assert fool(photos, out, *small) == 2 and "a.png changed since" in capsys.readouterr().err
    assert (out / "results.csv").read_bytes() == before


def test_a_folder_of_format_2_opens_whole(photos, tmp_path, small, monkeypatch):
    out = tmp_path / "out"
    assert fool(photos, out, *small) == 0
    earlier = rows_of(out)
    as_format_2(out)
    monkeypatch.setattr(levels, "level_round", lambda problem, plan, answers, *_: answers)
    assert fool(photos, out, *small) == 0 and rows_of(out) == earlier


def test_a_result_follows_its_photo_and_keeps_the_users_column(photos, tmp_path, small):
    out = tmp_path / "out"
    assert fool(photos, out, *small) == 0
    earlier = [{"my note": f"=1+{number}"} | row for number, row in enumerate(rows_of(out))]
    helpers.write_rows(out / "results.csv", earlier)
    (photos / "b.jpg").rename(photos / "c.jpg")
    cat().resize((90, 60)).save(photos / "a.jpg")
    assert fool(photos, out, *small) == 0
    new, *kept = rows_of(out)
    assert kept == [earlier[0], earlier[1] | {"source": "c.jpg"}] and new["image"] == "images/a.2.png"
    assert sorted(os.listdir(out / "images")) == ["a.2.png", "a.png", "b.png"]


def test_an_earlier_runs_pictures_are_no_photos(photos, tmp_path, small):
    assert fool(photos, photos / "first", *small) == fool(photos, tmp_path / "second", *small) == 0
    assert [row["source"] for row in rows_of(tmp_path / "second")] == ["a.png", "b.jpg"]


def test_photos_that_were_wrong_before_count_apart_and_their_labels_are_doubted(tmp_path, weights, capsys):
    for album in ("01", "02", "285"):
        (tmp_path / "photos" / album).mkdir(parents=True)
        shutil.copy(CAT, tmp_path / "photos" / album)
    assert fool(tmp_path / "photos", tmp_path / "out", "--keep", "none") == 0
    printed = capsys.readouterr()
    assert "2 of 3 photos, so the labels are likely wrong" in printed.err
    assert "fooled: 1 of 1\nwrong before any attack: 2\nmedian norm: 0." in printed.out
    assert [row["clean_correct"] for row in rows_of(tmp_path / "out")] == ["0", "0", "1"]


@pytest.mark.filterwarnings("error")
def test_a_name_in_chinese_gives_no_warning(photos, tmp_path, small):
    assert fool((photos / "a.png").rename(photos / "\u732b.png"), tmp_path / "out", *small) == 0


def test_names_that_are_not_utf8_have_a_row_each(photos, tmp_path, small):
    for name, byte in (("a.png", b"\xe9"), ("b.jpg", b"\xe8")):
        (photos / name).rename(photos / os.fsdecode(b"caf" + byte + b".png"))
    assert [fool(photos, tmp_path / "out", *small) for _ in range(2)] == [0, 0]
    rows = rows_of(tmp_path / "out")
    assert [row["source"] for row in rows] == [r"caf\xe8.png", r"caf\xe9.png"]
    assert [Image.open(tmp_path / "out" / row["image"]).size for row in rows] == [(170, 200), (180, 170)]


@pytest.mark.parametrize("name", ["results.csv", "examples.png", "images/a.png"])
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
        ((photos, tmp_path / "out", *small, "--fool", "resnet18"), "--fool takes one model"),
        ((photos, tmp_path / "out", "--keep", "resnet18", "--keep", "resnet34"), "--keep takes one model"),
        ((photos, tmp_path / "out", *small, "--time-limit", 0), "--time-limit"),
    ):
        assert fool(*arguments) == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@settings(max_examples=10)
@given(st.integers(40, 1300), st.integers(40, 1300), st.sampled_from(["test_vit", "convnext_tiny.in12k_ft_in1k_384"]))
def test_the_linear_view_is_timms_transform_but_for_its_rounding(width, height, name):
    image = cat().point(lambda value: 64 + value // 2).resize((width, height))
    victims = [Victim.parse(name), Victim.parse(RESNET_18)]
    canvas = Canvas([Sheet(image, victims)], victims, solution.Engine(solution.CPU, quick=True))
    coarse = torch.randint(-40, 40, (1, 3, 9, 9), generator=torch.Generator().manual_seed(0)) / 255
    delta = torch.nn.functional.interpolate(coarse, canvas.shape[1:]).flatten(1) * canvas.cell
    only = torch.tensor([0])
    assert (canvas.quick_view(delta, only) - AsSaved(canvas).true_view(delta, only)).abs().max() < 2.5 / 255
