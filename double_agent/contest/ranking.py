"""Several submissions on one split, side by side."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from double_agent.contest.grader import PLAIN, Grader, Scorecard
from double_agent.solution import KINDS, InputError, Photo, say
from double_agent.table import table

RATIO_TEXT = (
    "Norm ratio: how large a zip's perturbations are, beside the smallest that any of these zips has for the same "
    "photos. 1.00 means that its own are always the smallest, and 1.50 that they are half as large again."
)


class Entry(NamedTuple):
    path: Path
    cards: dict[str, Scorecard]  # by arithmetic

    @property
    def card(self) -> Scorecard:
        return self.cards[PLAIN]


def rank(grader: Grader, photos: Sequence[Photo], paths: Sequence[Path]) -> list[Entry]:
    """The highest score first. Of several zips, one that cannot be read is named and left out."""
    entries = []
    for path in paths:
        try:
            entries.append(Entry(path, grader.score(photos, path)))
        except InputError as error:
            if len(paths) == 1:
                raise
            say(f"warning: leaving out {path}: {error}")
    if not entries:
        raise InputError("none of the zips could be scored")
    return sorted(entries, key=lambda entry: entry.card.score, reverse=True)


def norm_ratio(entry: Entry, entries: Sequence[Entry]) -> float | None:
    """A ratio of sums, in which photos weigh as they do in the score. None where there is nothing to compare."""
    own = smallest = 0.0
    for row, *rivals in zip(entry.card.rows, *(other.card.rows for other in entries), strict=True):
        for kind in KINDS:
            if row.verdicts[kind].success:
                own += row.cost(kind)
                smallest += min(rival.cost(kind) if rival.verdicts[kind].success else math.inf for rival in rivals)
    return own / smallest if smallest else None


def short_names(entries: Sequence[Entry]) -> list[str]:
    """A table gets passed on, so a zip goes by its bare name, unless two share one."""
    names = [entry.path.name for entry in entries]
    return names if len(set(names)) == len(names) else [str(entry.path) for entry in entries]


def ranking_rows(entries: Sequence[Entry]) -> list[dict[str, str]]:
    rows = []
    for entry, name in zip(entries, short_names(entries), strict=True):
        card = entry.card
        ratio = norm_ratio(entry, entries)
        row = {
            "Place": str(1 + sum(other.card.score > card.score for other in entries)),
            "Submission": name,
            "Score": f"{card.score:.3f}",
            "Successes": f"{sum(card.successes.values())}/{2 * len(card.rows)}",
            "Norm ratio": "-" if ratio is None else f"{ratio:.2f}",
        }
        if len(entry.cards) > 1:
            row["Lowest score in TF32"] = f"{min(c.score for name, c in entry.cards.items() if name != PLAIN):.3f}"
        rows.append(row)
    return rows


def ranking_text(entries: Sequence[Entry]) -> str:
    rows = ranking_rows(entries)
    return f"{table(list(rows[0]), [list(row.values()) for row in rows])}\n{RATIO_TEXT}"
