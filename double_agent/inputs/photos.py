"""The photos of a token study: a contest split, or a folder of class folders."""

import random
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from double_agent.inputs.classes import wordnet_labels
from double_agent.solution import SUFFIXES, InputError, open_image, read_split


class Sample(NamedTuple):
    idx: int
    path: Path
    label: int
    places: int = 1  # in a batch: every photo is cropped to the model's size


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder`, in order, without the hidden ones that file managers leave."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != "Thumbs.db")
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def as_people_see_it(path: Path) -> Image.Image:
    """Upright and 8-bit, with transparent parts on white. The grader itself does none of this."""
    with open_image(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
            image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        flat = Image.new("RGB", image.size, "white")
        image = image.convert("RGBA")
        flat.paste(image, mask=image)
        return flat


def read_class_folders(folder: Path) -> list[Sample]:
    """Classes come from the folders' WordNet ids, never from their order, so any subset of ImageNet is right."""
    labels = wordnet_labels()
    paths = [path for path in visible_files(folder) if path.parent != folder and path.suffix.lower() in SUFFIXES]
    names = [path.relative_to(folder).parts[0] for path in paths]
    if unknown := sorted(set(names) - set(labels)):
        raise InputError(
            f"the photos have no labels: {folder / unknown[0]} is not named by an ImageNet WordNet id, "
            f"such as n01440764, and {folder} has no labels.json"
        )
    return [Sample(index, path, labels[name]) for index, (path, name) in enumerate(zip(paths, names, strict=True))]


def read_samples(folder: Path, limit: int | None, seed: int) -> tuple[list[Sample], list[str]]:
    """The photos, or a seeded sample of them, and a message for each one that is skipped."""
    if (folder / "labels.json").exists():
        photos, faults = read_split(folder)
        samples = [Sample(photo.idx, photo.path, photo.label) for photo in photos]
    else:
        samples, faults = read_class_folders(folder), []
        if not samples and any(path.suffix.lower() in SUFFIXES for path in visible_files(folder)):
            raise InputError(f"the photos in {folder} have no labels: it needs class folders, or a labels.json")
    if not samples:
        raise InputError("; ".join([f"{folder} has no usable photo", *faults[:3]]))
    return sorted(random.Random(seed).sample(samples, min(limit or len(samples), len(samples)))), faults
