"""`double-agent evaluate`: a submission's official score."""

import argparse
import json
from pathlib import Path

from double_agent.scoring import IMITATIONS, PLAIN, Grader, mixes, read_whole_split
from double_agent.solution import InputError, add_model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("split", type=Path, help="a folder with images/ and labels.json")
    parser.add_argument("submission", type=Path, help="the zip")
    parser.add_argument("--tf32", action="store_true", help="score again with convolutions in imitated TF32")
    parser.add_argument("--mixes", type=int, metavar="N", help="score again in N + 1 mixes of fp32 and TF32")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    if (args.mixes or 0) < 0:
        raise InputError("--mixes must be 0 or more")
    imitations = (IMITATIONS if args.tf32 else {}) | ({} if args.mixes is None else mixes(args.mixes))
    photos = read_whole_split(args.split)
    cards = Grader(args.models, args.device, **imitations).score(photos, args.submission)
    plain = cards.pop(PLAIN)
    if args.json:
        print(json.dumps(plain.as_json() | {name: card.as_json() for name, card in cards.items()}))
    elif cards:
        print("\n\n".join(f"[{name}]\n{card}" for name, card in (cards | {PLAIN: plain}).items()))
    else:
        print(plain)
    return 0
