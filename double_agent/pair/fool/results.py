"""The folder that `fool` writes, and goes on from: a PNG for each success, and results.csv."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image, ImageChops

from double_agent.files import check_marked
from double_agent.inputs.photos import Photos, Sample
from double_agent.ledger import CONTENT, FORMULA_STARTS, Ledger, printable
from double_agent.pair.fool.models import Guess, Wish
from double_agent.solution import InputError, open_image

TABLE = "results.csv"
FIGURE = "examples.png"
MARK = "double-agent fool"  # in every PNG that we write
ROLES = ("fool", "keep")
COLUMNS = (
    *("source", "image", "label", "success", "norm", "label_name"),
    *("fool_class", "fool_confidence", "keep_class", "keep_confidence", "fool_model", "keep_model"),
)
NORM_ERROR = 1e-4  # the table has six digits


class Result(NamedTuple):
    sample: Sample
    before: list[Guess]
    after: list[Guess]  # on the saved picture, or else on the photo
    norm: float | None = None  # infinite for a failure, and None while the search has not got that far

    @property
    def clean_correct(self) -> bool:
        return self.before[0].label == self.sample.label

    @property
    def fooled(self) -> bool:
        return self.norm is not None and self.norm < math.inf


def source_cell(sample: Sample) -> str:
    """Still a path, but never a formula."""
    return "./" * sample.source.startswith(FORMULA_STARTS) + printable(sample.source)


def distance(first: Image.Image, second: Image.Image) -> float:
    """The L2 norm, with values in [0, 1]."""
    if first.size != second.size:
        return math.inf
    counts = ImageChops.difference(first, second).histogram()  # of each level, in one channel after another
    return math.sqrt(sum(count * (place % 256) ** 2 for place, count in enumerate(counts))) / 255


class Folder:
    """It refuses, before any attack, a run that would destroy something."""

    def __init__(self, out: Path, photos: Photos, specs: Sequence[str], wish: Wish) -> None:
        self.out = out
        self.specs = specs
        self.wish = wish
        self.class_names = photos.names
        self.setting = {f"{role}_model": spec for role, spec in zip(ROLES, [*specs, ""], strict=False)}
        self.setting["target_class"] = "" if wish.target is None else str(wish.target)
        self.setting["least_confidence"] = str(wish.confidence or "")
        self.ledger = Ledger(out / TABLE, COLUMNS, [self.setting], photos.samples, lambda s: {"source": source_cell(s)})

        self.paths = {sample.idx: self.path_for(sample) for sample in photos.samples}
        inputs = {sample.path.resolve() for sample in photos.samples}
        for path in (out / FIGURE, *self.paths.values()):
            if path.resolve() in inputs:
                raise InputError(f"{path} is one of the photos, so it is left as it is; choose another --out")
            if path.exists():
                check_marked(path, "a picture of fool's", MARK)

    def row(self, sample: Sample) -> dict[str, str]:
        return self.ledger.get(self.setting, sample)

    def path_for(self, sample: Sample) -> Path:
        """A picture stays where its row says that it is."""
        name = PurePosixPath(sample.path.name if sample.in_split else source_cell(sample))
        return self.ledger.picture(self.row(sample), "image") or self.ledger.new_picture(str(name.with_suffix("")))

    def picture(self, sample: Sample) -> Image.Image | None:
        """The one that the photo's row names, if it can be read."""
        if path := self.ledger.picture(self.row(sample), "image"):
            with suppress(InputError), open_image(path) as opened:
                return opened.convert("RGB")
        return None

    def is_of_another_photo(self, sample: Sample, norm: float) -> bool:
        """A row of format 2 does not have its photo's hash. But a changed photo lies further from the picture."""
        with suppress(ValueError):
            return not self.row(sample).get(CONTENT) and norm > float(self.row(sample)["norm"]) * (1 + NORM_ERROR)
        return False

    def save_picture(self, sample: Sample, picture: Image.Image) -> None:
        self.ledger.save_picture(self.paths[sample.idx], picture, MARK)

    def record(self, result: Result, rounds: Sequence[str]) -> None:
        sample = result.sample
        cells: dict[str, object] = {
            "image": self.paths[sample.idx].relative_to(self.out).as_posix() if result.fooled else "",
            "label": sample.label,
            "success": "" if result.norm is None else int(result.fooled),
            "norm": "" if result.norm is None else f"{result.norm:.6g}",
            "label_name": self.class_names[sample.label],
            "clean_correct": int(result.clean_correct),
            "rounds": " ".join(rounds),
        }
        for role, guess in zip(ROLES, [*result.after, None], strict=False):
            cells[f"{role}_class"] = self.class_names[guess.label] if guess else ""
            cells[f"{role}_confidence"] = f"{guess.confidence:.4f}" if guess else ""
        self.ledger.put(self.setting, sample, cells)
