"""`double-agent tokens`: checks the request, runs each model's study, and writes the results."""

import argparse
import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from double_agent.files import write_csv, write_text
from double_agent.inputs.models import RESNET_18, VIT_TINY, Network, Victim, shared_classes
from double_agent.inputs.photos import UNLABELLED, Photos, Sample, read_photos
from double_agent.solution import Clock, Crew, InputError, Status, Team, Work, pick_device, say, show, stop_on_signals
from double_agent.tokens import figures, folder, paper, results
from double_agent.tokens.attack import METHODS, Series
from double_agent.tokens.batch import Threat
from double_agent.tokens.study import Finding, ModelStudy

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


def planned_keys(victims: Sequence[Victim], all_series: Sequence[Series], samples: Sequence[Sample]) -> set[folder.Key]:
    rows = []
    for victim, series, sample in product(victims, all_series, samples):
        more = {"source": results.source_of(sample)} | ({"fewest": ""} if series.fewest else {})
        rows += [results.setting_of(victim, series, budget, sample) | more for budget in series.budgets]
    return folder.keys_of(rows)


def write_results(args: argparse.Namespace, findings: Sequence[Finding], work: Work, classes: Sequence[str]) -> bool:
    """Gives whether every attack had finished. Results that lack some of an earlier run's go to a folder apart."""
    cells, unfinished = results.collect(findings, work, classes, args.out, save_images=False)
    if not cells:
        raise InputError("no attack was finished, so there is nothing to write")
    out = args.out
    if folder.saved_keys(out) - folder.keys_of(row for cell in cells for row in cell.rows):
        out = args.out / "partial"
        out.mkdir(exist_ok=True)
        say(f"warning: {args.out / folder.TABLE} is left as it was, since these results lack some of its rows")
    if args.save_images:
        cells, _ = results.collect(findings, work, classes, out, save_images=True)
    write_csv(out / folder.TABLE, [row for cell in cells for row in cell.rows])
    figures.draw(cells, findings, work, classes, out)
    summary = "Accuracies are over all photos, with 95% Wilson intervals.\n\n"
    summary += results.study_table(cells) if args.study else results.accuracy_table(cells)
    if args.fewest:
        summary += f"\n\n{results.fewest_table(cells)}"
    write_text(out / folder.SUMMARY, f"{folder.TITLE}\n\n{summary}\n")
    show(f"{summary}\nwrote {out / folder.TABLE}, {folder.SUMMARY} and the figures")
    return not unfinished


def run(args: argparse.Namespace) -> int:
    all_series, device = plan_series(args), pick_device(args.device)
    specs = dict.fromkeys(args.model or (paper.MODELS if args.study else DEFAULT_MODELS))
    victims = [Victim.parse(spec) for spec in specs]
    samples, faults, classes = choose_photos(args, shared_classes(victims))
    for victim in victims:
        check(victim, all_series)
    for fault in faults:
        say(f"warning: skipping {fault}")
    folder.check_folder(args.out, planned_keys(victims, all_series, samples))
    args.out.mkdir(parents=True, exist_ok=True)

    findings = []
    complete = not faults
    clock = Clock()
    team = Team(clock)
    status = Status(args.quiet or team.rank > 0)
    crew = Crew(device, clock, lambda where: args.batch_size or (CPU_BATCH if where.type == "cpu" else GPU_BATCH))
    with stop_on_signals(clock), team, Work(args.out / "attacks.work", team.rank) as work, crew:
        if not args.quiet:
            say(f"attacking on {crew.engines[0]}")
        for victim in victims:
            try:
                if not clock.interrupted:
                    findings += ModelStudy(victim, samples, work, clock).run(all_series, crew, team, status)
            except InputError as error:
                say(f"warning: leaving out a model: {error}")
                complete = False
        status.update("")
        team.gather(None)
        if team.rank > 0:
            return int(clock.interrupted)
        complete &= write_results(args, findings, work, classes) and not clock.interrupted
        work.finish(done=complete)
    return 0 if complete else 1
