"""`double-agent robustness`: checks the request, runs the search on each model, and writes the results."""

import argparse
import math
from functools import partial

from double_agent.files import check_marked
from double_agent.pictures import save_figure
from double_agent.robustness.attack import TABLE, Norms
from double_agent.robustness.results import Curve, accuracy_figure, accuracy_table
from double_agent.solution import EFFORTS, InputError
from double_agent.study.command import Study, add_study_arguments
from double_agent.study.summary import check_summary, write_summary

TITLE = "# L2 robustness"
FIGURE = "accuracy.png"
MARK = "double-agent robustness"
DEFAULT_EPS = (0.1, 0.25, 0.5)
NORMS_NOTE = "Norms are L2, at the model's input, with values in [0, 1]. The median is of the photos that it got right."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study_arguments(parser)
    add = parser.add_argument
    add("--eps", type=float, nargs="+", action="extend", help="L2 norms allowed (default: 0.1 0.25 0.5)")
    add("--effort", choices=EFFORTS, default="normal", help="default: normal")


def sum_up(study: Study, norms: Norms) -> int:
    """Gives the number of unfinished attacks."""
    curves = [Curve(victim, found) for victim in study.loaded if (found := norms.of(victim))]
    if not curves:
        raise InputError("no attack was finished, so there is nothing to sum up")
    save_figure(accuracy_figure(curves, study.args.eps), study.args.out / FIGURE, MARK)
    write_summary(study, TITLE, [accuracy_table(curves, study.args.eps), NORMS_NOTE], TABLE)
    return len(study.loaded) * len(study.photos.samples) - sum(len(curve.norms) for curve in curves)


def run(args: argparse.Namespace) -> int:
    if not all(0 < eps < math.inf for eps in args.eps or ()):
        raise InputError("--eps must be finite numbers above 0")
    args.eps = sorted(set(args.eps or DEFAULT_EPS))
    study = Study(args)
    norms = Norms(study)
    check_summary(args.out, TITLE)
    if args.out.exists():
        check_marked(args.out / FIGURE, "this study's figure", MARK)
    return study.run(norms.ledger, norms.work, partial(sum_up, study, norms))
