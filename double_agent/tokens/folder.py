"""A study's folder: what it holds already, and whether a new study may take its place."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from double_agent.files import check_marked, read_csv
from double_agent.solution import InputError

TABLE = "attacks.csv"
SUMMARY = "summary.md"
TITLE = "# Token attacks"
COMPANIONS = ("budget.png", "patch_size.png", "examples.png")
KEY_COLUMNS = ("model", "method", "patch", "budget", "linf", "unclipped", "index", "label", "source")
Key = tuple[str, ...]


def keys_of(rows: Iterable[Mapping[str, Any]]) -> set[Key]:
    """What the rows tell of. One that has the fewest tokens tells of two things."""
    keys = set()
    for row in rows:
        key = tuple(str(row.get(column)).encode(errors="replace").decode() for column in KEY_COLUMNS)
        keys |= {key, (*key, "fewest")} if "fewest" in row else {key}
    return keys


def saved_keys(out: Path) -> set[Key]:
    return keys_of(read_csv(out / TABLE))


def check_folder(out: Path, planned: set[Key]) -> None:
    """Refuse, before any attack, a study that would destroy something."""
    if not out.exists():
        return
    check_marked(out / TABLE, "a token study's table", "model,method,patch,budget,")
    check_marked(out / SUMMARY, "a token study's summary", TITLE)
    if lost := saved_keys(out) - planned:
        raise InputError(f"{out / TABLE} has {len(lost)} results that this study would not have; choose another --out")
    for name in COMPANIONS:
        if (out / name).exists() and not (out / TABLE).exists():
            raise InputError(f"{out / name} is not a token study's, so it is left as it is; choose another --out")
