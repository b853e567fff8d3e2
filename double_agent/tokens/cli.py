"""`double-agent tokens`: checks the request, runs each model's study, and writes the results."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import read_samples
from double_agent.solution import Clock, InputError, Work, exit_code, pick_device, say
from double_agent.tokens import figures, paper, results
from double_agent.tokens.attack import METHODS, Threat
from double_agent.tokens.study import Finding, ModelStudy, Series

DEFAULT_MODELS = ["resnet18.tv_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def parse(argv: Sequence[str] | None, prog: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog, description="Find how few patches break a timm ImageNet model.")
    add = parser.add_argument
    add("split", type=Path, help="a contest split, or a folder of class folders named by WordNet id")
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
    add("--quiet", action="store_true", help="hide the progress bar")
    args = parser.parse_args(argv)
    if args.study and any((args.budget, args.patch, args.method, args.linf, args.unclipped)):
        parser.error("--study sets --budget, --patch, --method, --linf and --unclipped itself")
    return args


def plan_series(args: argparse.Namespace) -> list[Series]:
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


def check(victim: Victim, all_series: Sequence[Series]) -> None:
    for series in all_series:
        try:
            count, tokens = series.threat.patches(*victim.size), victim.tokens(series.budgets[-1])
        except ValueError as error:
            raise InputError(f"{victim.name}: {error}") from error
        if tokens > count:
            raise InputError(f"{victim.name}: a budget of {tokens} is above its {count} tokens of that size")
    if victim.checkpoint:
        Network(victim, torch.device("cpu"))


def write_results(args: argparse.Namespace, findings: Sequence[Finding], work: Work) -> bool:
    """Gives whether every attack had finished. An interrupted run leaves an earlier run's files alone."""
    out = args.out / "partial" if work.clock.interrupted and (args.out / "attacks.csv").exists() else args.out
    out.mkdir(exist_ok=True)
    cells, unfinished = results.collect(findings, work, out, args.save_images)
    if work.clock.interrupted:
        say(f"warning: stopped early; the same command goes on from the work in {work.folder}")
    elif not cells:
        raise InputError("no attack could be run")
    if cells:
        results.write_csv(cells, work, out / "attacks.csv")
        figures.draw(cells, findings, work, out)
        print("Accuracies are over all photos, with 95% Wilson intervals.")
        print(results.study_table(cells) if args.study else results.accuracy_table(cells))
        if args.fewest:
            print(f"\n{results.fewest_table(cells)}")
        print(f"wrote {out / 'attacks.csv'} and its figures")
    return not unfinished


def run(args: argparse.Namespace) -> int:
    all_series, device = plan_series(args), pick_device(args.device)
    specs = dict.fromkeys(args.model or (paper.PRINTED if args.study else DEFAULT_MODELS))
    victims = [Victim.parse(spec) for spec in specs]
    samples, faults = read_samples(args.split, args.limit, args.seed)
    for victim in victims:
        check(victim, all_series)
    for fault in faults:
        say(f"warning: skipping {fault}")
    args.out.mkdir(parents=True, exist_ok=True)
    findings, batch_size, complete = [], args.batch_size or (8 if device.type == "cpu" else 32), not faults
    with Work(args.out / "attacks.work", Clock()) as work:
        for victim in victims:
            try:
                if not work.clock.interrupted:
                    findings += ModelStudy(victim, samples, work, device).run(all_series, batch_size, args.quiet)
            except InputError as error:
                say(f"warning: leaving out a model: {error}")
                complete = False
        if not work.meet():
            return int(work.clock.interrupted)
        complete &= write_results(args, findings, work) and not work.clock.interrupted
        if complete:
            work.clear()
    return 0 if complete else 1


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    args = parse(argv, prog)
    return exit_code(lambda: run(args))
