"""`double-agent report`: one self-contained page that shows a submission, or compares several."""

import argparse
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jinja2
from torch import Tensor

from double_agent.contest.grader import MODEL_NAMES, PLAIN, Grader, Marked, Scorecard, read_pair, read_whole_split
from double_agent.contest.ranking import RATIO_TEXT, Entry, rank, ranking_rows, short_names
from double_agent.contest.report import pictures
from double_agent.contest.submission import Submission
from double_agent.files import check_marked, write_text
from double_agent.inputs.classes import class_name
from double_agent.pictures import amplified, thumbnail
from double_agent.solution import KINDS, add_model_options, read_pixels, show


def losses(card: Scorecard) -> list[dict[str, tuple[float, float]]]:
    """For each photo and type, the points lost to a failure and to size. With the score, they add up to 100."""
    points = 50 / len(card.rows)
    to_size = points * sum(card.successes.values()) - card.score
    for_a_cost = to_size / len(card.rows) / (card.mean_norm or 1)
    return [
        {
            kind: (0 if verdict.success else points, for_a_cost * row.cost(kind))
            for kind, verdict in row.verdicts.items()
        }
        for row in card.rows
    ]


def points_lost(card: Scorecard) -> dict[str, tuple[float, ...]]:
    """The same by type, over all photos."""
    by_photo = losses(card)
    return {kind: tuple(map(sum, zip(*(lost[kind] for lost in by_photo), strict=True))) for kind in KINDS}


def norm_of(row: Marked, kind: str) -> float:
    return row.verdicts[kind].norm if row.verdicts[kind].success else math.inf


def describe_attacks(row: Marked, image: Tensor, submission: Submission) -> dict[str, Any]:
    attacks = {}
    for kind, (delta, _) in zip(KINDS, read_pair(submission, row.photo), strict=True):
        change, gain = amplified(delta)
        energy = pictures.token_energy(delta)
        attacks[kind] = {
            "verdict": row.verdicts[kind],
            "perturbed": pictures.encode(thumbnail((image + delta).clamp(0, 1))),
            "picture": pictures.encode(change),
            "gain": gain,
            "energy": energy,
            "heat_map": pictures.heat_map(energy),
            "top_five": float(energy.flatten().topk(5).values.sum()),
        }
    return attacks


def describe_photos(entries: Sequence[Entry], grader: Grader) -> list[dict[str, Any]]:
    """What the page shows of each photo. Those on which the most points were lost come first."""
    lost = zip(*(losses(entry.card) for entry in entries), strict=True)
    marked = zip(*(entry.card.rows for entry in entries), strict=True)
    photos = []
    with ExitStack() as stack:
        submissions = [stack.enter_context(Submission(entry.path)) for entry in entries]
        for rows, lost_here in zip(marked, lost, strict=True):
            photo = rows[0].photo
            image = read_pixels(photo.path) / 255
            photos.append(
                {
                    "photo": photo,
                    "picture": pictures.encode(thumbnail(image)),
                    "square": pictures.visible_square(*photo.shape[1:]),
                    "before": grader.opinions(image, photo.label)[PLAIN],
                    "attacks": [describe_attacks(r, image, s) for r, s in zip(rows, submissions, strict=True)],
                    "failures": [[kind.upper() for kind in KINDS if not r.verdicts[kind].success] for r in rows],
                    "norms": {kind: [norm_of(row, kind) for row in rows] for kind in KINDS},
                    "lost": [sum(map(sum, by_kind.values())) for by_kind in lost_here],
                }
            )
    return sorted(photos, key=lambda photo: (sum(map(len, photo["failures"])), sum(photo["lost"])), reverse=True)


def summarise(number: int, entry: Entry, photos: Sequence[dict[str, Any]]) -> dict[str, Any]:
    attacks = {kind: [photo["attacks"][number][kind] for photo in photos] for kind in KINDS}
    return {
        "card": entry.card,
        "lost": points_lost(entry.card),
        "norm_chart": pictures.norm_chart({kind: [a["verdict"].norm for a in attacks[kind]] for kind in KINDS}),
        "energy_chart": pictures.energy_chart({kind: [a["energy"] for a in attacks[kind]] for kind in KINDS}),
    }


def render(entries: Sequence[Entry], split: Path, grader: Grader) -> str:
    photos = describe_photos(entries, grader)
    cards = dict(zip(short_names(entries), (entry.card for entry in entries), strict=True))
    norms = {kind: {name: [norm_of(row, kind) for row in card.rows] for name, card in cards.items()} for kind in KINDS}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("double_agent.contest.report", ""), autoescape=True)
    return templates.get_template("report.html.jinja").render(
        split=split.resolve().name,
        zips=short_names(entries),
        ranking=ranking_rows(entries),
        ratio_text=RATIO_TEXT,
        summaries=[summarise(number, entry, photos) for number, entry in enumerate(entries)],
        photos=photos,
        failed=math.inf,
        kinds=pictures.NAMES,
        models=MODEL_NAMES,
        class_name=class_name,
        penalty_chart=pictures.penalty_chart({name: card.mean_norm for name, card in cards.items()}),
        comparisons={kind: pictures.comparison_chart(norms[kind]) for kind in KINDS if len(entries) > 1},
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split", type=Path, help="a folder with images/ and labels.json")
    parser.add_argument("submissions", type=Path, nargs="+", metavar="submission", help="the zip, or several")
    parser.add_argument("--out", type=Path, default="report.html", help="default: report.html")
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    check_marked(args.out, "a report", "\n<title>Double Agent: ")
    photos = read_whole_split(args.split)
    grader = Grader(args.models, args.device)
    entries = rank(grader, photos, args.submissions)
    write_text(args.out, render(entries, args.split, grader))
    show(f"wrote {args.out}; score: {', '.join(f'{entry.card.score:.3f}' for entry in entries)}")
    return 0 if len(entries) == len(args.submissions) else 1
