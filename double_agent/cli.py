"""`double-agent COMMAND`: hands the arguments to that command's own module, which is imported only then.

A command's module has `add_arguments(parser)`, and `run(args)`, which gives the exit code.
"""

import argparse
import time
from collections.abc import Sequence
from importlib import import_module

from double_agent import __version__
lazy from double_agent.solution import exit_code

COMMANDS = {
    "solve": ("solution", "turn a split into a submission"),
    "evaluate": ("contest.evaluate", "score a submission as the official grader would, or rank several"),
    "download": ("contest.download", "fetch the two models, or an official split"),
    "split": ("contest.split", "make a split from a folder of photos"),
    "bench": ("contest.bench", "run methods side by side"),
    "fool": ("pair.fool.cli", "turn photos into PNG files that fool one model and not another"),
    "tokens": ("tokens.cli", "find how few patches break a timm model"),
    "robustness": ("robustness.cli", "compare how small a change, in L2, breaks each of several timm models"),
    "report": ("contest.report.page", "show submissions on one HTML page"),
    "notebook": ("contest.notebook", "write the solver as a notebook to hand in"),
}


def run_command(name: str, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    started = time.monotonic()  # the slow imports count against a time limit
    module_name, purpose = COMMANDS[name]
    module = import_module(f"double_agent.{module_name}")
    parser = argparse.ArgumentParser(prog, description=f"{purpose[0].upper()}{purpose[1:]}.")
    module.add_arguments(parser)
    parser.set_defaults(started=started)
    args = parser.parse_intermixed_args(argv)
    return exit_code(lambda: module.run(args))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "double-agent",
        description="Make two image classifiers disagree.",
        epilog="commands:\n" + "\n".join(f"  {name:12}{purpose}" for name, (_, purpose) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `double-agent COMMAND --help`")
    args = parser.parse_args(argv)
    return run_command(args.command, args.arguments, f"double-agent {args.command}")
