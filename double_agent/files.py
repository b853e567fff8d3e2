"""Files and folders that appear whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from double_agent.solution import InputError, check_output


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the name `path` if the block ends without an error."""
    with TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    check_output(path.resolve())
    with staged(path.resolve()) as draft:
        yield draft


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already; move it away, or choose another name")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path) as draft:
        draft.mkdir()
        yield draft
