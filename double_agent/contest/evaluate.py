"""`double-agent evaluate`: a submission's official score, or a ranking of several."""

import argparse
import json
from pathlib import Path
from typing import Any

from double_agent.contest.grader import IMITATIONS, PLAIN, Grader, mixes, read_whole_split
from double_agent.contest.ranking import Entry, norm_ratio, rank, ranking_text
from double_agent.solution import InputError, add_model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split", type=Path, help="a folder with images/ and labels.json")
    parser.add_argument("submissions", type=Path, nargs="+", metavar="submission", help="the zip, or several to rank")
    parser.add_argument("--tf32", action="store_true", help="score again with convolutions in imitated TF32")
    parser.add_argument("--mixes", type=int, metavar="N", help="score again in N + 1 mixes of fp32 and TF32")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_options(parser)


def as_json(entry: Entry) -> dict[str, Any]:
    return entry.card.as_json() | {name: card.as_json() for name, card in entry.cards.items() if name != PLAIN}


def as_text(entry: Entry) -> str:
    """The official arithmetic comes last."""
    if len(entry.cards) == 1:
        return str(entry.card)
    names = sorted(entry.cards, key=lambda name: name == PLAIN)
    return "\n\n".join(f"[{name}]\n{entry.cards[name]}" for name in names)


def run(args: argparse.Namespace) -> int:
    if (args.mixes or 0) < 0:
        raise InputError("--mixes must be 0 or more")
    imitations = (IMITATIONS if args.tf32 else {}) | ({} if args.mixes is None else mixes(args.mixes))
    photos = read_whole_split(args.split)
    entries = rank(Grader(args.models, args.device, **imitations), photos, args.submissions)
    if len(args.submissions) == 1:
        print(json.dumps(as_json(entries[0])) if args.json else as_text(entries[0]))
    elif args.json:
        ranking = [{"name": str(e.path), "norm_ratio": norm_ratio(e, entries)} | as_json(e) for e in entries]
        print(json.dumps({"ranking": ranking}))
    else:
        print(ranking_text(entries))
    return 0 if len(entries) == len(args.submissions) else 1
