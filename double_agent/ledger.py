"""A command's table of results. With the pictures that it names, it is all that the command keeps between runs."""

import csv
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path, PurePosixPath

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from double_agent.inputs.photos import Sample
from double_agent.solution import InputError, Team, check_output, has_content, sha256, whole_file

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
CONTENT = "sha256"  # the column that ties a row to its photo. Tables of format 1 and 2 lack it
NAMED_AT_MOST = 5  # photos in one message

type Row = dict[str, str]
type Cells = Mapping[str, object]
type Key = tuple[tuple[str, ...], int]  # a setting, and a photo's index


def printable(name: str) -> str:
    r"""A file's name, with \xe9 for each byte that is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def as_row(cells: Cells) -> Row:
    """As text. A spreadsheet must not take a user's text for a formula."""
    return {column: "'" * str(cell).startswith(FORMULA_STARTS) + printable(str(cell)) for column, cell in cells.items()}


def content_of(sample: Sample) -> str:
    with suppress(OSError):  # the photo is skipped, with the cause, when its turn comes
        return sha256(sample.path)
    return ""


class Ledger:
    """A CSV file with a row for each setting and photo. A row belongs to its photo's content, not to its name.

    Columns that the user has added stay. Results that this run would not cover are refused, before any work.
    """

    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        settings: Sequence[Cells],
        samples: Sequence[Sample],
        naming: Callable[[Sample], Cells],
    ) -> None:
        """Every table of this kind has `columns`. A setting's cells, and those from `naming`, tell rows apart."""
        self.path = path
        self.columns = list(columns)
        self.setting_columns = list(settings[0])
        self.places = {self.setting_of(as_row(setting)): place for place, setting in enumerate(settings)}
        self.names = {sample.idx: as_row(naming(sample)) for sample in samples}
        self.contents = {sample.idx: content_of(sample) for sample in samples}
        self.lock = threading.Lock()
        self.changes: dict[Key, Row] = {}
        if path.parent.exists():
            check_output(path, "a file", Path.is_file)
        self.rows = self.read()
        named = ((row, column) for row in self.rows.values() for column in row if column.endswith("image"))
        self.pictures = {row[column].casefold() for row, column in named if self.picture(row, column)}

    def setting_of(self, row: Row) -> tuple[str, ...]:
        return tuple(row.get(column, "") for column in self.setting_columns)  # an older table may lack an option

    def lines(self) -> list[Row]:
        if not has_content(self.path):
            return []
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file, suppress(csv.Error):
            reader = csv.DictReader(file, restval="")
            header = reader.fieldnames or []
            rows = [row for row in reader if any(row.values())]
            if (
                set(self.columns) <= set(header)
                and len(set(header)) == len(header)
                and not any(None in r for r in rows)
            ):
                return rows
        raise InputError(
            f"{self.path} is left as it is, since it is not this command's table: that is separated by commas, names "
            f"each column once in its first line, and has {', '.join(self.columns)}. Mend it, or choose another --out"
        )

    def owners(self, rows: Sequence[Row]) -> list[int | None]:
        """Each row's photo: the one with its name and its content, or else one that has its content."""
        by_name = {tuple(cells.values()): idx for idx, cells in self.names.items()}
        by_old_name = {tuple(re.sub(r"\\x..", "?", part) for part in name): idx for name, idx in by_name.items()}
        columns = next(iter(self.names.values()))
        photos = [(tuple(row[column] for column in columns), row.get(CONTENT, "")) for row in rows]

        owners = {}
        for name, content in photos:
            idx = by_name.get(name, by_old_name.get(name))
            if idx is not None and content in ("", self.contents[idx]):
                owners[name, content] = idx
        unclaimed = defaultdict(list)
        for idx in sorted(self.contents.keys() - owners.values()):
            unclaimed[self.contents[idx]].append(idx)
        for name, content in photos:
            if (name, content) not in owners and content and unclaimed[content]:
                owners[name, content] = unclaimed[content].pop(0)

        self.refuse_changed([by_name[photo[0]] for photo in photos if photo not in owners and photo[0] in by_name])
        return [owners.get(photo) for photo in photos]

    def refuse_changed(self, indices: Sequence[int]) -> None:
        if names := sorted({self.names[idx]["source"] for idx in indices}):
            more = f" and {len(names) - NAMED_AT_MOST} more" * (len(names) > NAMED_AT_MOST)
            raise InputError(
                f"{', '.join(names[:NAMED_AT_MOST])}{more} changed since {self.path} was written, so its results and "
                "pictures are for another photo. Delete those rows and their pictures, or choose another --out"
            )

    def read(self) -> dict[Key, Row]:
        lines = self.lines()
        rows = {}
        for row, idx in zip(lines, self.owners(lines), strict=True):
            if idx is not None and self.setting_of(row) in self.places:
                rows[self.setting_of(row), idx] = row | self.names[idx]
        if lost := len(lines) - len(rows):
            raise InputError(
                f"{self.path} has {lost} results for other photos, models or options; choose another --out"
            )
        return rows

    def get(self, setting: Cells, sample: Sample) -> Row:
        """Empty if there is no such row."""
        return self.rows.get((self.setting_of(as_row(setting)), sample.idx), {})

    def put(self, setting: Cells, sample: Sample, cells: Cells) -> None:
        """Set these cells of a row. The file gets them at the next `save`."""
        key = self.setting_of(as_row(setting)), sample.idx
        row = as_row(setting) | self.names[sample.idx] | as_row(cells) | {CONTENT: self.contents[sample.idx]}
        with self.lock:
            self.changes[key] = self.changes.get(key, {}) | row
            self.rows[key] = self.rows.get(key, {}) | row

    def check_unchanged(self, sample: Sample) -> None:
        if content_of(sample) not in ("", self.contents[sample.idx]):
            raise InputError(f"{sample.path} changed during the run")

    def picture(self, row: Row, column: str) -> Path | None:
        """The file that a cell names, if it is there. Whatever the cell says, that is a PNG below `images`."""
        name = PurePosixPath(row.get(column, ""))
        ours = name.parts[:1] == ("images",) and name.suffix == ".png" and ".." not in name.parts
        return self.path.parent / name if ours and (self.path.parent / name).is_file() else None

    def new_picture(self, stem: str) -> Path:
        """A place below `images` that no row names. If the stem is taken, it gets a number."""
        names = (f"images/{stem}{number}.png" for number in chain([""], (f".{number}" for number in count(2))))
        with self.lock:
            name = next(name for name in names if name.casefold() not in self.pictures)
            self.pictures.add(name.casefold())
        return self.path.parent / name

    def save_picture(self, path: Path, picture: Image.Image, mark: str) -> None:
        """`mark` goes into the PNG, so that a later run knows it for ours."""
        info = PngInfo()
        info.add_text("Software", mark)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path) as draft:
                picture.save(draft, "png", pnginfo=info, compress_level=1)
        except OSError as error:  # a full disk is no fault of the device
            raise InputError(str(error)) from error

    def save(self, team: Team) -> None:
        """Put our changes into the file as it is now, with other ranks' rows and the user's edits."""
        with team.turn():
            rows = self.read()
            with self.lock:
                rows |= {key: rows.get(key, {}) | cells for key, cells in self.changes.items()}
                self.rows = dict(rows)
            if not rows:
                return
            ordered = [rows[key] for key in sorted(rows, key=lambda key: (self.places[key[0]], key[1]))]
            header = dict.fromkeys(chain(self.columns, *ordered))
            with (
                whole_file(self.path.resolve()) as draft,
                draft.open("w", errors="surrogateescape", newline="") as file,
            ):
                writer = csv.DictWriter(file, list(header))
                writer.writeheader()
                writer.writerows(ordered)

    def clear_drafts(self) -> None:
        """Of the pictures that a killed run was writing."""
        for draft in self.path.parent.glob("images/**/.*.png.draft"):
            draft.unlink()
