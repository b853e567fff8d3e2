"""Each of the grader's rules."""

import io
import json
import math
import os
import zipfile

import pytest
import torch
from helpers import SAMPLE, disputed, read_zip, write_split, write_zip

from double_agent.cli import main
from double_agent.contest import grader as scoring
from double_agent.contest import submission
from double_agent.contest.submission import Submission
from evaluate import build_preds, compute_score

pytestmark = pytest.mark.usefixtures("weights")
SHAPE = (3, 300, 451)
TARGETS = [{"idx": i, "image_path": SAMPLE / f"images/000{i}.png", "label": y} for i, y in enumerate((285, 872))]


def evaluate(capsys, path, *options):
    assert main(["evaluate", str(SAMPLE), str(path), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_score_follows_the_formula(solved, capsys):
    result, tensors = evaluate(capsys, solved.path, "--tf32"), read_zip(solved.path).values()
    mean_norm = sum(float(tensor.norm()) / tensor.numel() for tensor in tensors) / 2
    assert result["score"] == pytest.approx(100 * (1.5 - float(torch.tensor(50_000 * mean_norm).sigmoid())))
    assert result["tf32_truncated"]["score"] == result["score"] and len(result["photos"]) == 2
    assert compute_score(build_preds(solved.path, TARGETS), TARGETS) == pytest.approx(result["score"] / 100)


def test_tf32_can_change_a_verdict(solved, out, capsys, models):
    """Type B of the camera, shrunk until it only just succeeds in one arithmetic and fails in another."""
    tensors, image = read_zip(solved.path), scoring.read_pixels(TARGETS[1]["image_path"]) / 255

    def threshold(model, low=0.0, high=1.0):
        for _ in range(14):
            middle = (low + high) / 2
            fooled = model(scoring.preprocess([(image + middle * tensors["1_b.pt"]).clamp(0, 1)])).argmax() != 872
            low, high = (low, middle) if fooled else (middle, high)
        return high

    scale = (threshold(models[0]) + threshold(scoring.imitate_tf32(models[0], ["truncated"] * 20))) / 2
    result = evaluate(capsys, write_zip(out, tensors | {"1_b.pt": scale * tensors["1_b.pt"]}), "--tf32", "--mixes", "2")
    assert {result["successes"]["b"], result["tf32_truncated"]["successes"]["b"]} == {1, 2}
    assert {"tf32_rounded_stem", "tf32_mix_0", "tf32_mix_1"} < result.keys()


def test_failures_are_named_and_their_norms_count_before_clipping(solved, out, capsys):
    good = read_zip(solved.path)
    result = evaluate(capsys, write_zip(out, {"0_a.pt": good["0_b.pt"], "0_b.pt": torch.full(SHAPE, 5.0)}))
    first, camera = result["photos"]
    assert "ResNet-18 is wrong" in first["a"]["reason"] and "ViT-Tiny is still right" in first["a"]["reason"]
    assert first["b"]["norm"] == pytest.approx(5 * math.sqrt(math.prod(SHAPE)), rel=1e-3)
    assert camera["a"]["reason"].startswith("missing") and result["score"] == 0 and result["mean_norm"] > 3e-3


def test_missing_tensors_are_zeros_that_can_succeed(tmp_path, out, grader):
    split = write_split(tmp_path / "split", [disputed()], [0])
    (photo,) = scoring.read_whole_split(split)
    resnet, _ = grader.predict(scoring.read_pixels(photo.path) / 255)["fp32"]
    assert grader.score([photo._replace(label=resnet)], write_zip(out, {}))["fp32"].score == 50


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (torch.ones(1, *SHAPE), "shape"),
        (torch.ones(3, 451, 300), "shape"),
        (torch.ones(SHAPE, dtype=torch.uint8), "float"),
        (torch.ones(SHAPE).to_sparse(), "dense"),
        (torch.full(SHAPE, math.nan), "NaN"),
        (torch.full(SHAPE, math.inf), "infinity"),
        (torch.ones(SHAPE, device="meta"), "not a tensor"),
        ({"delta": torch.ones(SHAPE)}, "dict"),
        (b"junk", "not a tensor"),
        (Payload(), "not a tensor"),
    ],
)
def test_an_invalid_tensor_counts_as_zeros(out, monkeypatch, value, reason):
    monkeypatch.chdir(out.parent)
    with Submission(write_zip(out, {"0_a.pt": value})) as opened:
        delta, fault = opened.tensor("0_a.pt", SHAPE)
    assert reason in fault and torch.equal(delta, torch.zeros(SHAPE)) and not os.path.exists("ran")


@pytest.mark.parametrize(
    "value",
    [*(torch.ones(SHAPE, dtype=d) for d in (torch.half, torch.bfloat16, torch.double)), torch.ones(20, *SHAPE)[0]],
)
def test_any_float_type_and_an_oversized_member_are_valid(out, value):
    write_zip(out, {"0_a.pt": torch.zeros(SHAPE), "folder/0_a.pt": value})
    ((delta, _),) = build_preds(out, TARGETS[:1])
    assert delta.dtype == torch.float32 and torch.equal(delta, torch.ones(SHAPE))


@pytest.mark.parametrize("nested", [False, True])
def test_a_bomb_gets_no_score(out, capsys, monkeypatch, nested):
    monkeypatch.setattr(submission, "MAX_BYTES", 10**6)
    data, inner = bytes(17 * 4 * math.prod(SHAPE)), io.BytesIO()
    with zipfile.ZipFile(inner, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", data)
    assert main(["evaluate", str(SAMPLE), str(write_zip(out, {"0_a.pt": inner.getvalue() if nested else data}))]) == 2
    printed = capsys.readouterr()
    assert "0_a.pt unpacks to" in printed.err and not printed.out


def test_not_a_zip(out, capsys):
    out.write_text("hello")
    assert main(["evaluate", str(SAMPLE), str(out)]) == 2 and "out.zip as a zip" in capsys.readouterr().err


@pytest.mark.parametrize("length", [0, 50_000])
def test_a_faulty_split_gets_no_score(split, solved, capsys, length):
    path = split / "images" / "0001.png"
    path.write_bytes(path.read_bytes()[:length])
    assert main(["evaluate", str(split), str(solved.path)]) == 2
    printed = capsys.readouterr()
    assert "0001.png" in printed.err and not printed.out
