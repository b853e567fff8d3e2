"""A study's folder: what it holds already, and whether a new study may take its place."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from double_agent.files import check_marked
from double_agent.solution import InputError

TABLE = "attacks.csv"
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
    if not (out / TABLE).exists():
        return set()
    with (out / TABLE).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return keys_of(csv.DictReader(file))


def check_folder(out: Path, planned: set[Key]) -> None:
    """Refuse, before any attack, a study that would destroy something."""
    if not out.exists():
        return
    check_marked(out / TABLE, "a token study's table", "model,method,patch,budget,")
    if lost := saved_keys(out) - planned:
        raise InputError(f"{out / TABLE} has {len(lost)} results that this study would not have; choose another --out")
    for name in COMPANIONS:
        if (out / name).exists() and not (out / TABLE).exists():
            raise InputError(f"{out / name} is not a token study's, so it is left as it is; choose another --out")
