"""A user's photos: one file, a plain folder, class folders or a contest split."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageCms, ImageOps

from double_agent.inputs.classes import IMAGENET_CLASSES, class_names, imagenet_labels, own_labels
from double_agent.solution import InputError, open_image, read_split, say

UNLABELLED = -1
PHONE_SUFFIXES = {".heic", ".heif"}  # Pillow does not read them, and the user should hear of it
CLUTTER = {"Thumbs.db", "__MACOSX"}
OUR_TABLES = {"results.csv": "fool_model", "attacks.csv": "clean_correct", "norms.csv": "clean_correct"}  # and a column
OUR_PICTURES = {"images", "accuracy.png", "examples.png", "budget.png", "patch_size.png"}
LEVELS_OF_16_BITS = 257  # in one level of 8


class Sample(NamedTuple):
    idx: int
    path: Path
    source: str  # its path from what the user named
    label: int = UNLABELLED
    in_split: bool = False
    places: int = 1  # in a batch: every photo is cropped to the model's size

    def image(self) -> Image.Image:
        """In RGB. A contest split is read as the grader reads it."""
        with open_image(self.path) as image:
            return image.convert("RGB") if self.in_split else as_people_see_it(image)


class Photos(NamedTuple):
    samples: list[Sample]
    faults: list[str]  # a message for each photo that is skipped
    names: list[str]  # of the classes


def upright(opened: Image.Image) -> Image.Image:
    """Pillow writes the other tags again as it turns a photo, and fails on a mistyped one. So it gets only this tag."""
    image = opened.copy()
    image.info = {key: value for key, value in opened.info.items() if key == "transparency"}
    with suppress(SyntaxError, struct.error):  # viewers also show a photo whose tags are damaged
        image.getexif()[ExifTags.Base.Orientation] = opened.getexif().get(ExifTags.Base.Orientation)
    return ImageOps.exif_transpose(image)


def as_people_see_it(opened: Image.Image) -> Image.Image:
    """Upright, 8-bit and sRGB, with transparent parts on white."""
    image = upright(opened)
    if image.mode == "F":
        raise ValueError("its values are floats, whose range could be any; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = image.convert("I").point(lambda value: value / LEVELS_OF_16_BITS + 0.5).convert("L")
    rgba = image.convert("RGBA")
    colours = rgba.convert("RGB")
    if profile := opened.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers also ignore a profile that is damaged, or for another mode
            source = image if image.mode == "CMYK" else colours.convert("L") if image.mode[0] == "L" else colours
            target = ImageCms.createProfile("sRGB")
            colours = ImageCms.profileToProfile(source, io.BytesIO(profile), target, outputMode="RGB") or colours
    flat = Image.new("RGB", image.size, "white")
    flat.paste(colours, mask=rgba)
    return flat


def holds_results(folder: Path) -> bool:
    """Whether one of our commands has written its table there."""
    for table, column in OUR_TABLES.items():
        with suppress(OSError), (folder / table).open("rb") as file:
            if column.encode() in file.readline():
                return True
    return False


def visible(folder: Path) -> list[Path]:
    """Without the hidden entries that file managers leave, and the pictures of an earlier run."""
    hidden = CLUTTER | OUR_PICTURES if holds_results(folder) else CLUTTER
    return [path for path in sorted(folder.iterdir()) if path.name[0] != "." and path.name not in hidden]


def files_below(folder: Path, avoid: frozenset[Path]) -> Iterator[Path]:
    """In order, and through linked folders, but never round in a circle."""
    avoid |= {folder.resolve()}
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in avoid:
            yield from files_below(path, avoid)


def find_photos(path: Path, out: Path | None = None) -> list[Sample]:
    """One photo, or all those below a folder, with no labels. A command's own output, `out`, is passed over."""
    if path.is_file():
        return [Sample(0, path, path.name)]
    if not path.is_dir():
        raise InputError(f"there is no photo or folder {path}")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN} | PHONE_SUFFIXES
    files = files_below(path, frozenset([out.resolve()] if out else []))
    files = (file for file in files if file.suffix.lower() in suffixes)
    return [Sample(index, file, file.relative_to(path).as_posix()) for index, file in enumerate(files)]


def split_photos(folder: Path, classes: int) -> Photos:
    photos, faults = read_split(folder)
    if classes > IMAGENET_CLASSES or any(photo.label >= classes for photo in photos):
        raise InputError(f"the labels in {folder / 'labels.json'} do not suit a model with {classes:,} classes")
    samples = [Sample(idx, path, f"images/{path.name}", label, in_split=True) for idx, path, label, _ in photos]
    return Photos(samples, faults, class_names(classes, {}))


def folder_photos(folder: Path, classes: int, out: Path | None) -> Photos:
    samples = find_photos(folder, out)
    homes = [sample.source.split("/")[0] if "/" in sample.source else "" for sample in samples]
    names = sorted(set(homes) - {""})
    labels: dict[str, int] = {}
    if names and classes == IMAGENET_CLASSES:
        albums = "" in homes and names[0].isdecimal()  # numbered folders beside loose photos are no classes
        labels = {} if albums else imagenet_labels(folder, names)
    elif names and "" not in homes:
        folders = [path for path in visible(folder) if path.is_dir() and not (out and path.resolve() == out.resolve())]
        names = [path.name for path in folders if not holds_results(path)]  # an empty folder is a class too
        labels = own_labels(folder, names, classes)
    samples = [sample._replace(label=labels.get(home, UNLABELLED)) for sample, home in zip(samples, homes, strict=True)]
    return Photos(samples, [], class_names(classes, labels))


def read_photos(path: Path, classes: int = IMAGENET_CLASSES, out: Path | None = None) -> Photos:
    """With labels where there are any, for models with this many classes."""
    photos = split_photos(path, classes) if (path / "labels.json").exists() else folder_photos(path, classes, out)
    if not photos.samples:
        raise InputError("; ".join([f"{path} has no usable photo", *photos.faults[:3]]))
    return photos


def doubt_labels(right: int, labelled: int) -> None:
    """Call it with the number of labelled photos that some model gets right."""
    if right < labelled / 2:
        say(
            f"warning: no model gets the label right on {labelled - right} of {labelled} photos, so the labels are "
            "likely wrong. Folders named by a number, such as 01, count as classes; if they are albums, rename them"
        )
