"""Outputs that appear whole or not at all, and replace nothing but their own kind."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from double_agent.solution import InputError, check_output, rename, whole_file

MARK_BYTES = 2000
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_marked(path: Path, kind: str, mark: str) -> None:
    """Our files of this kind have `mark` near their start."""

    def has_mark(path: Path) -> bool:
        with path.open("rb") as file:
            return mark.encode() in file.read(MARK_BYTES)

    check_output(path.resolve(), kind, has_mark)


def write_text(path: Path, text: str) -> None:
    with whole_file(path.resolve()) as draft:
        draft.write_text(text, errors="replace", newline="")


def as_text(cell: object) -> object:
    """A spreadsheet must not take a user's text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), extrasaction="ignore")
    writer.writeheader()
    writer.writerows({column: as_text(cell) for column, cell in row.items()} for row in rows)
    write_text(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    """No rows if there is no file."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return list(csv.DictReader(file))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A draft to fill, which takes the name `path` if the block ends without an error."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already; move it away, or choose another name")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder, path.name)
        draft.mkdir()
        yield draft
        rename(draft, path)
