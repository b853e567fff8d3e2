"""`double-agent tokens`: checks the request, runs each model's study, and writes the results."""

import argparse
from collections.abc import Sequence
from functools import partial

from double_agent.inputs.models import Victim
from double_agent.inputs.photos import Sample
from double_agent.solution import InputError, say
from double_agent.study.command import DEFAULT_MODELS, Placed, Study, Work, add_study_arguments, positive
from double_agent.study.summary import write_summary
from double_agent.tokens import figures, paper, results
from double_agent.tokens.attack import METHODS, Series
from double_agent.tokens.batch import Threat
from double_agent.tokens.folder import TABLE, TITLE, Folder
from double_agent.tokens.study import ModelStudy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_arguments(parser)
    add = parser.add_argument
    add("--budget", type=positive, nargs="+", action="extend", metavar="K", help="patches to change (default: 1)")
    add("--patch", type=positive, nargs="+", action="extend", metavar="P", help="a patch's side (default: 16)")
    add("--method", choices=METHODS, nargs="+", action="extend", help="default: race")
    add("--linf", type=positive, metavar="LEVELS", help="the most grey levels that a value may move")
    add("--unclipped", action="store_true", help="lift every bound on the values, as the authors' code does")
    add("--fewest", action="store_true", help="also find the fewest tokens that break each photo")
    add("--study", choices=["paper"], help="run all the paper's tables, by default on its eight models")
    add("--save-images", action="store_true", help="write each adversarial image as a PNG")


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


def check(victim: Victim, all_series: Sequence[Series]) -> None:
    for series in all_series:
        try:
            count, tokens = series.threat.patches(*victim.size), victim.tokens(series.budgets[-1])
        except ValueError as error:
            raise InputError(f"{victim.name}: {error}") from error
        if tokens > count:
            raise InputError(f"{victim.name}: a budget of {tokens} is above its {count} tokens of that size")


def sum_up(study: Study, all_series: Sequence[Series], folder: Folder, gallery: figures.Gallery) -> int:
    """Gives the number of unfinished attacks."""
    cells, unfinished = results.collect(folder, study.loaded, all_series, study.photos.samples)
    if not cells:
        raise InputError("no attack was finished, so there is nothing to sum up")
    figures.draw(cells, gallery, study.args.out)
    tables = [results.study_table(cells) if study.args.study else results.accuracy_table(cells)]
    if study.args.fewest:
        tables.append(results.fewest_table(cells))
    write_summary(study, TITLE, tables, TABLE)
    return unfinished


def run(args: argparse.Namespace) -> int:
    all_series = plan_series(args)
    study = Study(args, paper.MODELS if args.study else DEFAULT_MODELS)
    for victim in study.victims:
        check(victim, all_series)
    folder = Folder(study, all_series)
    gallery = figures.Gallery(study.photos.names)

    def plan(victim: Victim, placed: Placed, samples: list[Sample]) -> Work:
        return ModelStudy(victim, placed, folder, gallery).work(all_series, samples)

    return study.run(folder.ledger, plan, partial(sum_up, study, all_series, folder, gallery))
