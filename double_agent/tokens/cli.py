"""`double-agent tokens`: checks the request, runs each model's study, and writes the results."""

import argparse
import random
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from double_agent.files import write_text
from double_agent.inputs.models import RESNET_18, VIT_TINY, Network, Victim, shared_classes
from double_agent.inputs.photos import UNLABELLED, Photos, read_photos
from double_agent.solution import Clock, Crew, InputError, Saver, Status, Team, pick_device, say, show, stop_on_signals
from double_agent.tokens import figures, paper, results
from double_agent.tokens.attack import METHODS, Series
from double_agent.tokens.batch import Threat
from double_agent.tokens.folder import SUMMARY, TABLE, TITLE, Folder
from double_agent.tokens.study import ModelStudy

DEFAULT_MODELS = [RESNET_18, VIT_TINY]
CPU_BATCH = 8
GPU_BATCH = 32


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("split", type=Path, help="a contest split, or a folder of class folders")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for attacks.csv and the figures")
    add("--model", action="append", metavar="NAME[=CHECKPOINT]", help="repeatable (default: the contest's two)")
    add("--budget", type=positive, nargs="+", action="extend", metavar="K", help="patches to change (default: 1)")
    add("--patch", type=positive, nargs="+", action="extend", metavar="P", help="a patch's side (default: 16)")
    add("--method", choices=METHODS, nargs="+", action="extend", help="default: race")
    add("--linf", type=positive, metavar="LEVELS", help="the most grey levels that a value may move")
    add("--unclipped", action="store_true", help="lift every bound on the values, as the authors' code does")
    add("--fewest", action="store_true", help="also find the fewest tokens that break each photo")
    add("--study", choices=["paper"], help="run all the paper's tables, by default on its eight models")
    add("--limit", type=positive, metavar="N", help="a seeded sample of N photos")
    add("--seed", type=int, default=0, help="of that sample (default: 0)")
    add("--save-images", action="store_true", help="write each adversarial image as a PNG")
    add("--batch-size", type=positive, metavar="N", help="default: 8 on a CPU, else 32")
    add("--device", help="such as cpu, cuda or mps (default: the best there is)")
    add("--quiet", action="store_true", help="hide the progress")


def plan_series(args: argparse.Namespace) -> list[Series]:
    if args.study and any((args.budget, args.patch, args.method, args.linf, args.unclipped)):
        raise InputError("--study sets --budget, --patch, --method, --linf and --unclipped itself")
    if args.study:
        return [series._replace(fewest=args.fewest) for series in paper.study_series()]
    if args.unclipped and args.linf:
        say("warning: under --unclipped, --linf has no effect, as in the authors' code")
    if args.unclipped and args.save_images:
        say("warning: under --unclipped no image is saved, since a PNG cannot hold the values")
    budgets, linf = tuple(sorted(set(args.budget or [1]))), None if args.unclipped else args.linf
    return [
        Series(method, Threat(patch, linf, args.unclipped), budgets, args.fewest)
        for method in dict.fromkeys(args.method or ["race"])
        for patch in dict.fromkeys(args.patch or [16])
    ]


def choose_photos(args: argparse.Namespace, classes: int) -> Photos:
    """Those with labels, or a seeded sample of them."""
    photos = read_photos(args.split, classes, args.out)
    samples = [sample for sample in photos.samples if sample.label != UNLABELLED]
    if not samples:
        raise InputError(
            f"the photos in {args.split} have no labels: it needs a labels.json, or class folders named by number or "
            "by WordNet id, such as n01440764. `double-agent split` labels photos"
        )
    if loose := len(photos.samples) - len(samples):
        say(f"left out {loose} photos that are in no class folder")
    count = min(args.limit or len(samples), len(samples))
    return photos._replace(samples=sorted(random.Random(args.seed).sample(samples, count)))


def check(victim: Victim, all_series: Sequence[Series]) -> None:
    for series in all_series:
        try:
            count, tokens = series.threat.patches(*victim.size), victim.tokens(series.budgets[-1])
        except ValueError as error:
            raise InputError(f"{victim.name}: {error}") from error
        if tokens > count:
            raise InputError(f"{victim.name}: a budget of {tokens} is above its {count} tokens of that size")
    if victim.checkpoint:
        Network(victim)


def write_summary(args: argparse.Namespace, cells: Sequence[results.Cell], gallery: figures.Gallery) -> None:
    figures.draw(cells, gallery, args.out)
    summary = "Accuracies are over all photos, with 95% Wilson intervals.\n\n"
    summary += results.study_table(cells) if args.study else results.accuracy_table(cells)
    if args.fewest:
        summary += f"\n\n{results.fewest_table(cells)}"
    write_text(args.out / SUMMARY, f"{TITLE}\n\n{summary}\n")
    show(f"{summary}\nwrote {args.out / TABLE}, {SUMMARY} and the figures")


def run(args: argparse.Namespace) -> int:
    all_series = plan_series(args)
    specs = dict.fromkeys(args.model or (paper.MODELS if args.study else DEFAULT_MODELS))
    victims = [Victim.parse(spec) for spec in specs]
    photos = choose_photos(args, shared_classes(victims))
    for victim in victims:
        check(victim, all_series)
    for fault in photos.faults:
        say(f"warning: skipping {fault}")
    folder = Folder(args.out, victims, all_series, photos, args.save_images)
    gallery = figures.Gallery(photos.names)
    clock = Clock()
    team = Team(args.out / TABLE, clock)
    device = pick_device(args.device)
    crew = Crew(device, clock, lambda where: args.batch_size or (CPU_BATCH if where.type == "cpu" else GPU_BATCH))
    status = Status(args.quiet or team.rank > 0)
    saver = Saver(partial(folder.ledger.save, team))
    args.out.mkdir(parents=True, exist_ok=True)

    def meanwhile(study: ModelStudy) -> None:
        status.update(study.describe)
        saver.now_and_then()

    with stop_on_signals(clock), team, crew:
        if not args.quiet:
            say(f"attacking on {crew.engines[0]}")
        for victim in takewhile(lambda _: not clock.interrupted, victims):
            try:
                study = ModelStudy(victim, folder, gallery, clock)
            except InputError as error:
                say(f"warning: leaving out a model: {error}")
            else:
                study.run(all_series, photos.samples[team.rank :: team.size], crew, partial(meanwhile, study))
        status.clear()
        folder.ledger.save(team)
        team.gather(None)
        if team.rank > 0:
            return int(clock.interrupted)
        folder.ledger.save(team)  # which reads the other ranks' rows
        folder.ledger.clear_drafts()
        loaded = [victim for victim in victims if victim.spec in folder.weights]
        cells, unfinished = results.collect(folder, loaded, all_series, photos.samples)
        if not cells:
            raise InputError("no attack was finished, so there is nothing to sum up")
        write_summary(args, cells, gallery)
    return 1 if photos.faults or unfinished or clock.interrupted or loaded != victims else 0
