"""`double-agent report`: one self-contained page that shows a submission."""

import argparse
from pathlib import Path
from typing import Any

import jinja2

from double_agent.contest.report import pictures
from double_agent.contest.submission import Submission
from double_agent.files import check_marked, write_text
from double_agent.inputs.classes import class_name
from double_agent.scoring import PLAIN, Grader, Marked, Scorecard, read_pair, read_whole_split
from double_agent.solution import KINDS, add_model_options, read_pixels, show


def describe(row: Marked, submission: Submission) -> dict[str, Any]:
    """What the page shows of one photo."""
    attacks = {}
    for kind, (delta, _) in zip(KINDS, read_pair(submission, row.photo), strict=True):
        (picture, gain), energy = pictures.amplified(delta), pictures.token_energy(delta)
        attacks[kind] = {
            "verdict": row.verdicts[kind],
            "picture": picture,
            "gain": gain,
            "energy": energy,
            "heat_map": pictures.heat_map(energy),
            "top_five": float(energy.flatten().topk(5).values.sum()),
        }
    picture = pictures.encode(pictures.thumbnail(read_pixels(row.photo.path) / 255))
    square = pictures.visible_square(*row.photo.shape[1:])
    return {"photo": row.photo, "picture": picture, "square": square, "attacks": attacks}


def points_lost(card: Scorecard) -> dict[str, tuple[float, float]]:
    """By type, the points lost to failures and to size. With the score, they add up to 100."""
    photos, lost = len(card.rows), {}
    to_size = 50 * sum(card.successes.values()) / photos - card.score
    for kind, successes in card.successes.items():
        share = sum(row.cost(kind) for row in card.rows) / photos / (card.mean_norm or 1)
        lost[kind] = 50 * (1 - successes / photos), to_size * share
    return lost


def render(card: Scorecard, split: Path, path: Path) -> str:
    """Failures come first, then the photos whose norms cost the most."""
    rows = sorted(
        card.rows, key=lambda row: (sum(v.success for v in row.verdicts.values()), -sum(map(row.cost, KINDS)))
    )
    with Submission(path) as submission:
        photos = [describe(row, submission) for row in rows]
    templates = jinja2.Environment(loader=jinja2.PackageLoader("double_agent.contest.report", ""), autoescape=True)
    return templates.get_template("report.html.jinja").render(
        card=card,
        split=split.resolve().name,
        submission=path.name,
        lost=points_lost(card),
        photos=photos,
        names=pictures.NAMES,
        class_name=class_name,
        penalty_chart=pictures.penalty_chart(card.mean_norm),
        norm_chart=pictures.norm_chart({kind: [row.verdicts[kind].norm for row in rows] for kind in KINDS}),
        energy_chart=pictures.energy_chart({kind: [p["attacks"][kind]["energy"] for p in photos] for kind in KINDS}),
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split", type=Path, help="a folder with images/ and labels.json")
    parser.add_argument("submission", type=Path, help="the zip")
    parser.add_argument("--out", type=Path, default="report.html", help="default: report.html")
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    check_marked(args.out, "a report", "\n<title>Double Agent: ")
    photos = read_whole_split(args.split)
    card = Grader(args.models, args.device).score(photos, args.submission)[PLAIN]
    write_text(args.out, render(card, args.split, args.submission))
    show(f"wrote {args.out}; score: {card.score:.3f}")
    return 0
