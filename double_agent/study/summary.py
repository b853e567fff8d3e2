"""A study's summary: its accuracies with their intervals, and what a paper must state of how they were measured."""

import json
import math
import platform
import textwrap
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from double_agent import __version__
from double_agent.files import check_marked, write_text
from double_agent.inputs.models import Victim
from double_agent.solution import Engine, show
from double_agent.study.command import Study

SUMMARY = "summary.md"
LIBRARIES = ("torch", "torchvision", "timm", "pillow")
NO_OPTIONS = ("model", "out", "quiet", "started")  # these change no figure, or are stated elsewhere
Z_95 = 1.959964


def wilson(successes: int, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval, in percent."""
    centre = successes + Z_95**2 / 2
    spread = Z_95 * math.sqrt(successes * (count - successes) / count + Z_95**2 / 4)
    scale = 100 / (count + Z_95**2)
    return max(0, scale * (centre - spread)), min(100, scale * (centre + spread))


def percent(successes: int, count: int) -> str:
    low, high = wilson(successes, count)
    return f"{100 * successes / count:.1f} [{low:.1f}, {high:.1f}]"


def section(title: str, facts: Mapping[str, object]) -> str:
    """As JSON, whose quotes keep a user's text on its line."""
    lines = (f"  {name}: {json.dumps(value, default=str, ensure_ascii=False)}" for name, value in facts.items())
    return "\n".join([title, *lines])


def model_facts(victim: Victim, digest: str) -> dict[str, object]:
    return {"name": victim.spec, "weights": victim.source, "sha256": digest, **victim.config, **victim.options}


def method(study: Study) -> str:
    """An indented block, which Markdown shows as it is."""
    options = {name: value for name, value in vars(study.args).items() if name not in NO_OPTIONS}
    engine = Engine(study.device, quick=True)
    versions = {"double-agent": __version__, "python": platform.python_version()}
    sections = [
        *(section("model", model_facts(victim, study.weights[victim.spec])) for victim in study.loaded),
        section("options", options | {"photos used": len(study.photos.samples), "device": engine}),
        section("versions", versions | {name: version(name) for name in LIBRARIES}),
    ]
    return textwrap.indent("\n".join(sections), "    ")


def check_summary(out: Path, title: str) -> None:
    if out.exists():
        check_marked(out / SUMMARY, "this study's summary", title)


def write_summary(study: Study, title: str, tables: Sequence[str], table_name: str) -> None:
    """The tables are printed too."""
    out = study.args.out
    results = "\n\n".join(["Accuracies are over all photos, with 95% Wilson intervals.", *tables])
    write_text(out / SUMMARY, f"{title}\n\n{results}\n\n## How it was measured\n\n{method(study)}\n")
    show(f"{results}\nwrote {out / table_name}, and beside it {SUMMARY} and the curves")
