"""Pictures that several commands draw."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from double_agent.solution import whole_file

THUMBNAIL = 280
LABEL_END = 26  # letters
PEAK_QUANTILE = 0.999  # the values beyond it are shown as black or white


class Example(NamedTuple):
    title: str
    original: Tensor
    before: str  # what the model said of the original
    adversarial: Tensor
    after: str


def thumbnail(image: Tensor) -> Tensor:
    scale = min(1, THUMBNAIL / max(image.shape[1:]))
    return F.interpolate(image[None], [max(1, round(side * scale)) for side in image.shape[1:]], mode="area")[0]


def shrunk(image: Image.Image) -> Tensor:
    """A thumbnail in floats, in which a change of one level still shows. A large photo is never held in floats."""
    scale = min(1, THUMBNAIL / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    bands = (band.convert("F").resize(size, Image.Resampling.BOX) for band in image.split())
    return torch.cat([TF.pil_to_tensor(band) for band in bands]) / 255


def amplified(delta: Tensor) -> tuple[Tensor, float]:
    """A thumbnail of a perturbation about mid-grey, and the gain that shows it. Zeros have no gain."""
    small = thumbnail(delta.clamp(-1, 1))
    peak = float(small.abs().quantile(PEAK_QUANTILE)) or float(small.abs().max())
    gain = 0.5 / peak if peak > 1e-12 else 0
    return 0.5 + gain * small, gain


def example_sheet(examples: Sequence[Example]) -> Figure:
    """A row for each: the original, the adversarial image, and their difference."""
    figure = Figure(figsize=(8, 3.2 * len(examples) or 1), layout="constrained")
    if not examples:
        figure.suptitle("No photo was both changed and broken.")
        return figure
    for row, example in zip(figure.subfigures(len(examples), squeeze=False)[:, 0], examples, strict=True):
        change, gain = amplified(example.adversarial - example.original)
        pictures = thumbnail(example.original), thumbnail(example.adversarial), change
        titles = (
            f"before: {example.before}",
            f"after: {example.after}",
            f"the change, times {gain:,.1f}",
        )
        row.suptitle(example.title.encode(errors="replace").decode(), parse_math=False, fontsize=10)
        for axes, picture, title in zip(row.subplots(1, 3), pictures, titles, strict=True):
            axes.imshow(picture.clamp(0, 1).permute(1, 2, 0).numpy())
            axes.set_title(title, parse_math=False, fontsize=8)
            axes.set_axis_off()
    return figure


def as_label(name: str) -> str:
    """A user's name for a legend: never a formula, and cut in the middle if it is too long."""
    name = name.encode(errors="replace").decode()
    short = name if len(name) <= 2 * LABEL_END else f"{name[:LABEL_END]}…{name[-LABEL_END:]}"
    return short.replace("$", r"\$")


def as_png(figure: Figure, **options: Any) -> bytes:
    """A letter that the font lacks, as in a Chinese name, is drawn as a box. The table has the name itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure.savefig(data := io.BytesIO(), format="png", **options)
    return data.getvalue()


def save_figure(figure: Figure, path: Path, mark: str) -> None:
    """`mark` goes into the file, so that a later run knows it for ours."""
    with whole_file(path) as draft:
        draft.write_bytes(as_png(figure, dpi=120, metadata={"Software": mark}))
