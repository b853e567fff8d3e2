"""The folder that `fool` writes: a PNG for each success, and results.csv."""

import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torchvision.transforms.functional as TF
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from double_agent.files import FORMULA_STARTS, as_text, check_marked, read_csv
from double_agent.inputs.photos import Sample
from double_agent.pair.fool.attack import Guess, Pair
from double_agent.solution import Engine, InputError, open_image, whole_file

TABLE = "results.csv"
FIGURES = ("accuracy.png", "examples.png")
MARK = "double-agent fool"  # in every PNG that we write
ROLES = ("fool", "keep")
Row = dict[str, Any]


class Result(NamedTuple):
    sample: Sample
    before: list[Guess]
    after: list[Guess]  # on the saved file, or else on the photo
    norm: float | None  # infinite for a failure, and None if the search did not get that far
    image: str = ""


def source_cell(sample: Sample) -> str:
    """Still a path, but never a formula."""
    source = sample.source.encode(errors="replace").decode()
    return f"./{source}" if source.startswith(FORMULA_STARTS) else source


def image_names(samples: Sequence[Sample]) -> dict[int, str]:
    """By index, the PNG's path from the folder. Where cat.jpg lies beside cat.png, the names get a number."""
    sources = {
        sample.idx: PurePosixPath(sample.path.name if sample.in_split else source_cell(sample)) for sample in samples
    }
    uses = Counter(str(source.with_suffix("")).casefold() for source in sources.values())
    names = {}
    for index, source in sources.items():
        shared = uses[str(source.with_suffix("")).casefold()] > 1
        names[index] = f"images/{source}.{index}.png" if shared else f"images/{source.with_suffix('.png')}"
    return names


def model_cells(specs: Sequence[str]) -> Row:
    return {f"{role}_model": spec for role, spec in zip(ROLES, [*specs, ""], strict=False)}


def check_folder(out: Path, samples: Sequence[Sample], specs: Sequence[str]) -> None:
    """Refuse, before any attack, a run that would destroy something."""
    if not out.exists():
        return
    check_marked(out / TABLE, "a table of fool's", "source,image,label,success,norm,")
    sources = {source_cell(sample) for sample in samples}
    for row in read_csv(out / TABLE):
        if row["source"] not in sources or any(row.get(k) != as_text(v) for k, v in model_cells(specs).items()):
            raise InputError(f"{out / TABLE} has results for other photos or models; choose another --out")
    inputs = {sample.path.resolve() for sample in samples}
    for path in (out / name for name in (*FIGURES, *image_names(samples).values())):
        if path.resolve() in inputs:
            raise InputError(f"{path} is one of the photos, so it is left as it is; choose another --out")
        if path.exists():
            check_marked(path, "a picture of fool's", MARK)


def distance(first: Image.Image, second: Image.Image) -> float:
    """The L2 norm, with values in [0, 1]."""
    change = TF.pil_to_tensor(first).int() - TF.pil_to_tensor(second)
    return math.sqrt(change.square_().sum()) / 255


def png_bytes(picture: Image.Image) -> bytes:
    info = PngInfo()
    info.add_text("Software", MARK)
    data = io.BytesIO()
    picture.save(data, "png", pnginfo=info, compress_level=1)
    return data.getvalue()


def keep_best(
    result: Result, photo: Image.Image, found: Image.Image | None, out: Path, name: str, pair: Pair, engine: Engine
) -> Result:
    """Of the new picture and the one in the folder already, the smaller that succeeds as a file."""
    files = [png_bytes(found)] if found else []
    if (out / name).exists():
        files.append((out / name).read_bytes())
    best = None
    for data in files:
        try:
            with open_image(io.BytesIO(data)) as opened:  # type: ignore[arg-type]
                picture = opened.convert("RGB")
        except InputError:
            continue
        if picture.size == photo.size and (norm := distance(picture, photo)) < (best[0] if best else math.inf):
            fooled, *kept = guesses = pair.guesses(picture, engine)
            if fooled.label != result.sample.label and all(guess.label == result.sample.label for guess in kept):
                best = norm, guesses, data
    if best is None:
        return result
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    with whole_file(out / name) as draft:
        draft.write_bytes(best[2])
    return result._replace(norm=best[0], after=best[1], image=name)


def row_of(result: Result, specs: Sequence[str], names: Sequence[str]) -> Row:
    row: Row = {
        "source": source_cell(result.sample),
        "image": result.image,
        "label": result.sample.label,
        "success": "" if result.norm is None else int(bool(result.image)),
        "norm": "" if result.norm is None else f"{result.norm:.6g}",
        "label_name": names[result.sample.label],
    }
    for role, guess in zip(ROLES, [*result.after, None], strict=False):
        row[f"{role}_class"] = names[guess.label] if guess else ""
        row[f"{role}_confidence"] = f"{guess.confidence:.4f}" if guess else ""
    return row | model_cells(specs)


def merged_rows(out: Path, samples: Sequence[Sample], rows: Sequence[Row]) -> list[Row]:
    """Where this run has no verdict on a photo, an earlier run's row stays."""
    merged = {row["source"]: row for row in rows}
    for earlier in read_csv(out / TABLE):
        if merged.get(earlier["source"], {}).get("success", "") == "":
            merged[earlier["source"]] = earlier
    return [merged[source] for source in map(source_cell, samples) if source in merged]
