"""Splits as people save them. The solver and the evaluator share this code."""

import json

import pytest
import torch
import torchvision.transforms.functional as TF
from helpers import SAMPLE, cat
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from double_agent.solution import InputError, read_pixels, read_split

CLEAN = [(0, 285, (3, 300, 451)), (1, 872, (3, 512, 512))]


def facts(split):
    photos, faults = read_split(split)
    return [(photo.idx, photo.label, photo.shape) for photo in photos], faults


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    digits=st.integers(1, 6),
    spell=st.sampled_from([int, str, float, "{:04d}".format, " {}.0".format]),
)
def test_labels_however_saved(tmp_path_factory, encoding, newline, digits, spell):
    split = tmp_path_factory.mktemp("split")
    (split / "images").symlink_to(SAMPLE / "images")
    text = json.dumps({f"{index:0{digits}d}": spell(label) for index, label, _ in CLEAN[::-1]}, indent=1)
    (split / "labels.json").write_text(text, encoding, newline=newline)
    assert facts(split) == (CLEAN, [])


@pytest.mark.parametrize("name", ["0.png", "0000.JPG", "00.webp"])
def test_photos_are_found_by_index_among_litter(split, name):
    (split / "images" / "0000.png").unlink()
    cat().save(split / "images" / name)
    for litter in (".DS_Store", "._0000.png", "0000.xmp", "Thumbs.db"):
        (split / "images" / litter).write_bytes(b"\0\5")
    assert facts(split) == (CLEAN, [])


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "1", "I;16", "CMYK", "RGB"])
def test_pixels_are_the_graders(tmp_path, mode):
    path, exif = tmp_path / ("0.jpg" if mode in ("CMYK", "RGB") else "0.png"), Image.Exif()
    exif[0x0112] = 6  # a rotation, which the grader ignores
    image = cat().convert("I").point(lambda value: value * 3).convert(mode) if mode == "I;16" else cat().convert(mode)
    image.save(path, exif=exif)
    assert torch.equal(read_pixels(path) / 255, TF.to_tensor(Image.open(path).convert("RGB")))
    assert read_pixels(path).shape == (3, 300, 451)


@pytest.mark.parametrize("label", ["-1", "1000", "5.5", "true", "null", '"cat"', "[5]", "NaN", '285, "00": 285'])
def test_a_bad_label_costs_one_photo(split, label):
    (split / "labels.json").write_text(f'{{"0": {label}, "1": 872}}')
    photos, (fault,) = facts(split)
    assert photos == CLEAN[1:] and "labels.json" in fault and "photo 0" in fault


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_text("<html>"), "cannot identify"),
        (lambda path: cat().save(path.with_name("0.jpg")), "more than one"),
        (lambda path: Image.new("1", (10000, 10)).save(path), "100:1"),
        (lambda path: Image.new("1", (14000, 14000)).save(path), "limit"),
    ],
)
def test_a_bad_file_costs_one_photo(split, spoil, cause):
    spoil(split / "images" / "0000.png")
    photos, (fault,) = facts(split)
    assert photos == CLEAN[1:] and "0000.png" in fault and cause in fault


@pytest.mark.parametrize("text", [b"", b"{}", b"[285]", b'[["0", 1]]', b'{"0": 285', b'{"cat": 1}', b"\xff\xff\xff"])
def test_malformed_labels(split, text):
    (split / "labels.json").write_bytes(text)
    with pytest.raises(InputError, match=r"labels\.json"):
        read_split(split)
