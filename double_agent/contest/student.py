"""What a student's own attack needs: the models, a split's photos, a zip and its score."""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from double_agent.contest.grader import MODEL_NAMES, PLAIN, Grader, Scorecard, member_names, read_pair, read_whole_split
from double_agent.contest.ranking import rank, ranking_text
from double_agent.contest.submission import Submission, find_fault
from double_agent.inputs.classes import class_name
from double_agent.pictures import Example, example_sheet
from double_agent.solution import KINDS, Photo, add_member, check_output, preprocess, read_pixels, whole_file

Attack = Callable[[Tensor, int], Sequence[Tensor]]  # from an image and its label to the perturbations A and B
MARK = b"double-agent Contest.write_zip"


def is_students(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == MARK


class Contest:
    """A split and the two models. An image is 3 x H x W, in [0, 1], at its photo's own size."""

    def __init__(self, split: str | Path, models: str | Path | None = None, device: str | None = None) -> None:
        self.photos = read_whole_split(Path(split))
        self.grader = Grader(models, device)
        self.models = self.grader.models[PLAIN]  # ResNet-18 and ViT-Tiny, which take the grader's view

    def image(self, photo: Photo) -> Tensor:
        return (read_pixels(photo.path) / 255).to(self.grader.device)

    def view(self, image: Tensor) -> Tensor:
        """What the grader makes of an image: 1 x 3 x 224 x 224, clamped, resized, cropped and normalised."""
        return preprocess([image.clamp(0, 1)])

    def resnet(self, image: Tensor) -> Tensor:
        """1,000 logits, with a gradient."""
        return self.models[0](self.view(image))[0]

    def vit(self, image: Tensor) -> Tensor:
        return self.models[1](self.view(image))[0]

    def write_zip(self, path: str | Path, attack: Attack) -> None:
        """Attack every photo. The zip replaces only one that this method wrote."""
        path = Path(path).resolve()
        check_output(path, "a zip that write_zip wrote", is_students)
        with whole_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.comment = MARK
            for photo in self.photos:
                deltas = attack(self.image(photo), photo.label)
                if not isinstance(deltas, tuple | list) or len(deltas) != len(KINDS):
                    raise ValueError("an attack must return two tensors: the perturbations of types A and B")
                for name, delta in zip(member_names(photo), deltas, strict=True):
                    if fault := find_fault(delta, photo.shape):
                        raise ValueError(f"the grader would not take {name}: {fault}")
                    add_member(archive, name, delta.detach().cpu().clone())

    def score(self, path: str | Path) -> Scorecard:
        return self.grader.score(self.photos, path)[PLAIN]

    def ranking(self, *paths: str | Path) -> str:
        return ranking_text(rank(self.grader, self.photos, [Path(path) for path in paths]))

    def picture(self, path: str | Path, photo: Photo) -> Figure:
        """A zip's two perturbations of one photo, with their norms and what the fooled model says."""
        image = read_pixels(photo.path) / 255
        with Submission(path) as submission:
            tensors = list(read_pair(submission, photo))
        verdicts = self.grader.mark(photo, tensors)[PLAIN].verdicts
        before = self.grader.opinions(image)[PLAIN]
        examples = []
        for (kind, verdict), (delta, _), fooled in zip(verdicts.items(), tensors, (1, 0), strict=True):
            outcome = "succeeds" if verdict.success else "fails"
            title = f"Type {kind.upper()}, on {MODEL_NAMES[fooled]}, {outcome} with a norm of {verdict.norm:.3f}"
            said = [f"{class_name(o[fooled].label)}, {o[fooled].confidence:.0%}" for o in (before, verdict.opinions)]
            examples.append(Example(title, image, said[0], (image + delta).clamp(0, 1), said[1]))
        return example_sheet(examples)
