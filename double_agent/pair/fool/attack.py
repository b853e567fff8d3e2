"""The search on a user's photos. Each success is saved as it is found, and read back for its next round.

So memory does not grow with the album.
"""

import math
import time
from collections.abc import Sequence
from itertools import islice

import torch
from PIL import Image

from double_agent.inputs.classifier import TRIAL_IMAGES
from double_agent.inputs.photos import UNLABELLED, Sample
from double_agent.pair import levels
from double_agent.pair.agents import pursue
from double_agent.pair.fool.canvas import AsSaved, Canvas, Sheet
from double_agent.pair.fool.figures import EXAMPLES, example
from double_agent.pair.fool.models import Pair, Wish
from double_agent.pair.fool.results import Folder, Result, distance
from double_agent.pair.rounds import rounds_for
from double_agent.pictures import Example
from double_agent.solution import EFFORTS, Answer, Clock, Engine, Plan, Task, say


class Attack:
    """The photos that have been looked at, and how far each has come."""

    def __init__(self, pair: Pair, folder: Folder, effort: str, clock: Clock) -> None:
        self.pair = pair
        self.folder = folder
        self.plans = rounds_for(plain=folder.wish == Wish(), levels=True)[: EFFORTS[effort]]
        self.clock = clock
        self.tasks: dict[int, Task] = {}
        self.results: dict[int, Result] = {}
        self.examples: dict[int, Example] = {}
        self.left_out: list[int] = []  # photos that have no label to keep, or none to lose
        self.changed: list[int] = []  # since their pictures were made
        self.slowest_look = 0.0  # in seconds

    def look(self, engine: Engine, batch: Sequence[Sample]) -> None:
        """Label one photo, and take the picture that an earlier run left of it as the start."""
        (sample,) = batch
        self.pair.on(engine)
        started = time.monotonic()
        photo = sample.image()
        guesses = self.pair.guesses(photo, engine)
        self.slowest_look = max(self.slowest_look, time.monotonic() - started)
        picture = self.folder.picture(sample)
        if picture and self.folder.is_of_another_photo(sample, distance(picture, photo)):
            return self.changed.append(sample.idx)
        if sample.idx in islice(self.folder.paths, TRIAL_IMAGES):
            self.pair.measure_slopes(photo, engine)
        if sample.label == UNLABELLED and guesses[0].label != guesses[-1].label:
            said = zip(self.pair.victims, (self.folder.class_names[guess.label] for guess in guesses), strict=True)
            say(f"left out {sample.path}: {', '.join(f'{victim.spec} says {name}' for victim, name in said)}")
            return self.left_out.append(sample.idx)
        if sample.label == UNLABELLED:
            sample = sample._replace(label=guesses[0].label)
        if sample.label == self.folder.wish.target:
            say(f"left out {sample.path}: the target is its right class")
            return self.left_out.append(sample.idx)

        result = Result(sample, guesses, guesses)
        answer = Answer()
        if picture and (earlier := self.judged(result, photo, picture, engine)):
            result = earlier
            answer = Answer(None, earlier.norm or 0, done=tuple(self.folder.row(sample).get("rounds", "").split()))
        self.tasks[sample.idx] = Task(sample, self.plans, (3, photo.height, photo.width), answer=answer)
        self.results[sample.idx] = result
        if result.fooled or self.folder.row(sample).get("success") != "0":  # an earlier failure stands, for now
            self.folder.record(result, answer.done)

    def judged(self, result: Result, photo: Image.Image, picture: Image.Image, engine: Engine) -> Result | None:
        """The result with this picture, if it succeeds through timm's own transform."""
        sample = result.sample
        fooled, *kept = guesses = self.pair.guesses(picture, engine)
        norm = distance(picture, photo)
        kept_right = all(guess.label == sample.label for guess in kept)
        if not (self.folder.wish.granted(fooled, sample.label) and kept_right and norm < math.inf):
            return None
        result = result._replace(after=guesses, norm=norm)
        if norm and sum(idx < sample.idx for idx in list(self.examples)) < EXAMPLES:
            self.examples[sample.idx] = example(result, photo, picture, self.folder)
            for idx in sorted(self.examples)[EXAMPLES:]:
                self.examples.pop(idx, None)
        return result

    def sheet(self, sample: Sample) -> Sheet:
        self.folder.ledger.check_unchanged(sample)
        return Sheet(sample.image(), self.pair.victims)

    def answer_so_far(self, task: Task, sheet: Sheet) -> Answer:
        picture = self.folder.picture(task.photo) if task.answer.norm < math.inf else None
        return task.answer._replace(delta=sheet.grid_of(picture) if picture else None)

    def play(self, plan: Plan, engine: Engine, tasks: Sequence[Task]) -> None:
        sheets = [self.sheet(task.photo) for task in tasks]
        canvas = Canvas(sheets, self.pair.victims, engine)
        labels = torch.tensor([task.photo.label for task in tasks], device=engine.device)
        problem = pursue(self.pair.forms(engine), canvas, self.folder.wish.goal(labels), self.clock)
        answers = list(map(self.answer_so_far, tasks, sheets, strict=True))
        found = levels.level_round(problem, plan, answers, canvas.cell / 255, AsSaved(canvas))
        for task, sheet, answer in zip(tasks, sheets, found, strict=True):
            result = self.results[task.photo.idx]
            if answer.delta is not None and answer.norm < task.answer.norm:
                picture = sheet.picture(answer.delta)
                if better := self.judged(result, sheet.image, picture, engine):
                    self.folder.save_picture(task.photo, picture)
                    result = better
            norm = math.inf if result.norm is None else result.norm
            task.record(plan, answer._replace(delta=None, norm=norm), self.clock)
            if norm == math.inf and not task.next_plan():  # a failure counts once there is nothing left to try
                result = result._replace(norm=math.inf)
            self.results[task.photo.idx] = result
            if result.norm is not None:
                self.folder.record(result, task.answer.done)

    def describe(self) -> str:
        fooled = sum(result.fooled for result in list(self.results.values()))
        return f"{fooled} of {len(self.results)} photos fooled{self.clock.note()}"
