"""`double-agent notebook`: solution.py as the notebook that a contestant hands in."""

import argparse
import re
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from double_agent import solution
from double_agent.files import check_marked, write_text

MARK = "# Double Agent Dilemma (IOAI 2026): the smallest"
RUN_TEXT = """## Run

The split comes from `DATA_DIR` and `TEST_SPLIT`, and the weights from `MODELS_DIR`. The contest allows 720 s. To be
safe we plan for 600, of which 30 are left for the kernel's start.
A skipped photo gives a warning, never an exception."""
RUN_CODE = """# The organisers' evaluator shows the output only of a cell that names make_submission_zip.
make_submission_zip = partial(solve, out="submission.zip", quiet=True)
summary = make_submission_zip(time_limit=600 - 30)"""


def make_notebook() -> nbformat.NotebookNode:
    """Each `# %% Title` section becomes a text cell, from the comment under the title, and a code cell."""
    head, *sections = re.split(r"^# %% ", Path(solution.__file__).read_text(), flags=re.MULTILINE)
    _, docstring, imports = head.split('"""', 2)
    cells = [new_markdown_cell(f"# {docstring.strip()}"), new_code_cell(imports.strip())]
    for section in sections[:-1]:  # the last is the command line, which would read the kernel's arguments
        comment, code = section.split("\n\n", 1)
        title, *lines = (line.removeprefix("# ") for line in comment.splitlines())
        cells += [new_markdown_cell("\n".join([f"## {title}", "", *lines])), new_code_cell(code.strip())]
    cells += [new_markdown_cell(RUN_TEXT), new_code_cell(RUN_CODE)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel, "accelerator": "GPU"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", nargs="?", type=Path, default="solution.ipynb", help="default: solution.ipynb")


def run(args: argparse.Namespace) -> int:
    check_marked(args.out, "the solver's notebook", f'"{MARK}')
    write_text(args.out, nbformat.writes(make_notebook()))
    solution.show(f"wrote {args.out}")
    return 0
