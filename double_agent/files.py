"""Outputs that appear whole or not at all, and replace nothing but their own kind."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from double_agent.solution import InputError, check_output, whole_file

MARK_BYTES = 2000


def check_marked(path: Path, kind: str, mark: str) -> None:
    """Our files of this kind have `mark` near their start."""

    def has_mark(path: Path) -> bool:
        with path.open("rb") as file:
            return mark.encode() in file.read(MARK_BYTES)

    check_output(path.resolve(), kind, has_mark)


def write_text(path: Path, text: str) -> None:
    with whole_file(path.resolve()) as draft:
        draft.write_text(text, errors="replace", newline="")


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
        draft.replace(path)
