"""`fool`'s sheet of examples."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from double_agent.pair.fool.models import Guess
from double_agent.pair.fool.results import FIGURE, MARK, Folder, Result
from double_agent.pictures import Example, example_sheet, save_figure, shrunk

EXAMPLES = 4


def example(result: Result, photo: Image.Image, picture: Image.Image, folder: Folder) -> Example:
    def opinions(guesses: Sequence[Guess]) -> str:
        said = zip(folder.specs, guesses, strict=True)
        return "".join(f"\n{short_name(spec)}:\n{folder.class_names[g.label]}, {g.confidence:.0%}" for spec, g in said)

    title = f"{result.sample.source}: norm {result.norm:.3g}"
    return Example(title, shrunk(photo), opinions(result.before), shrunk(picture), opinions(result.after))


def short_name(spec: str) -> str:
    """Without the folders of its checkpoint."""
    name, sign, checkpoint = spec.partition("=")
    return name + sign + Path(checkpoint).name


def draw(examples: Mapping[int, Example], out: Path) -> None:
    """The examples are by photo."""
    save_figure(example_sheet([examples[idx] for idx in sorted(examples)]), out / FIGURE, MARK)
