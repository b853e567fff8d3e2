"""`double-agent notebook`: solution.py as the notebook that a contestant hands in."""

import argparse
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from double_agent.files import whole_file
from double_agent.solution import exit_code

RUN_TEXT = """## Run

The split comes from `DATA_DIR` and `TEST_SPLIT`, and the weights from `MODELS_DIR`. The grader allows 600 s, of
which 30 are left for the kernel's start and the imports. A skipped photo gives a warning, never an exception."""
RUN_CODE = 'summary = solve(out="submission.zip", time_limit=600 - 30, quiet=True)'


def make_notebook() -> nbformat.NotebookNode:
    """Each `# %% Title` section becomes a text cell, from the comment under the title, and a code cell."""
    head, *sections = re.split(r"^# %% ", Path(inspect.getfile(exit_code)).read_text("utf-8"), flags=re.MULTILINE)
    _, docstring, imports = head.split('"""', 2)
    cells = [new_markdown_cell(f"# {docstring.strip()}"), new_code_cell(imports.strip())]
    for section in sections[:-1]:  # the last is the command line, which would read the kernel's arguments
        comment, code = section.split("\n\n", 1)
        title, *lines = (line.removeprefix("# ") for line in comment.splitlines())
        cells += [new_markdown_cell("\n".join([f"## {title}", "", *lines])), new_code_cell(code.strip())]
    cells += [new_markdown_cell(RUN_TEXT), new_code_cell(RUN_CODE)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel, "accelerator": "GPU"})


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description="Write solution.py as a notebook to hand in.")
    parser.add_argument("out", nargs="?", type=Path, default="solution.ipynb", help="default: solution.ipynb")
    out = parser.parse_args(argv).out

    def run() -> int:
        with whole_file(out) as draft:
            nbformat.write(make_notebook(), draft)
        print(f"wrote {out}")
        return 0

    return exit_code(run)
