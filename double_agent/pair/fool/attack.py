"""The search on a user's photos, with each answer saved as it is found."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from PIL import Image

from double_agent import decay, solution
from double_agent.inputs import attention
from double_agent.inputs.models import Network, Victim
from double_agent.inputs.photos import Sample
from double_agent.pair import levels, orbit, rounds
from double_agent.pair.fool import canvas
from double_agent.pair.fool.canvas import AsSaved, Canvas, Sheet, unpack
from double_agent.solution import (
    EFFORTS,
    WAVE_BATCHES,
    Agent,
    Answer,
    Crew,
    Engine,
    InputError,
    Judge,
    Model,
    Plan,
    Progress,
    Status,
    Work,
    code_fingerprint,
    fingerprint,
    pose,
    schedule,
    sha256,
)


class Guess(NamedTuple):
    label: int
    confidence: float


class Pair:
    """The fooled model, and the kept one if there is one."""

    def __init__(self, victims: Sequence[Victim]) -> None:
        self.victims = victims
        networks = [Network(victim) for victim in victims]
        self.facts = [(network.digest, victim.config) for network, victim in zip(networks, victims, strict=True)]
        self.on = cache(lambda engine: [network.on(engine) for network in networks])

    @torch.no_grad()
    def guesses(self, image: Image.Image, engine: Engine) -> list[Guess]:
        """Each model's class for a photo, through timm's own transform."""
        guesses = []
        for victim, network in zip(self.victims, self.on(engine), strict=True):
            confidence, label = network(victim.crop(image)[None].to(engine.device))[0].softmax(0).max(0)
            if confidence.isnan():
                raise InputError(f"{victim.spec} gives NaN")
            guesses.append(Guess(int(label), float(confidence)))
        return guesses

    def agents(self, engine: Engine) -> tuple[Agent, Agent]:
        def agent(number: int, network: Network) -> Agent:
            def on_packed(model: Model) -> Model:
                return lambda inputs: model(unpack(inputs, self.victims, number))

            exact = partial(attention.with_attention, on_packed(network))
            quick = partial(attention.with_attention, on_packed(network.quick))
            spare = rounds.SPARE if engine.device.type == "cpu" else rounds.GPU_SPARE
            judges = [Judge(on_packed(network), spare)]
            return Agent(quick if engine.dtype == torch.bfloat16 else exact, exact, judges, network.head())

        fool, *keep = (agent(number, network) for number, network in enumerate(self.on(engine)))
        return fool, keep[0] if keep else fool._replace(judges=())  # with no judge to object, it is never guarded


class Attack:
    """Labelled photos, and how far each has come."""

    def __init__(self, pair: Pair, samples: Sequence[Sample], effort: str, work: Work) -> None:
        self.pair = pair
        self.work = work
        code = solution, rounds, orbit, levels, canvas, attention, decay
        facts = pair.facts, [code_fingerprint(vars(module)) for module in code]
        self.names = {s: fingerprint(facts, sha256(s.path), s.source, s.label, s.in_split) for s in samples}
        fresh = Progress(rounds.LEVEL_ROUNDS[: EFFORTS[effort]])
        self.progress = {s: fresh._replace(**work.load(name).get("progress", {})) for s, name in self.names.items()}

    def answer(self, sample: Sample) -> Answer:
        return Answer(**self.work.load(self.names[sample]).get("answer", {}))

    def picture(self, sample: Sample, image: Image.Image) -> Image.Image | None:
        grid = self.answer(sample).delta
        return None if grid is None else Sheet(image, self.pair.victims[0]).picture(grid)

    def gave_up(self, sample: Sample) -> bool:
        """A failure counts only once the search has nothing left to try."""
        state = self.progress.get(sample)
        return state is not None and state.norm == math.inf and state.next_plan() is None

    def improve(self, plan: Plan, crew: Crew, status: Status, engine: Engine, samples: Sequence[Sample]) -> None:
        view = Canvas([sample.image() for sample in samples], self.pair.victims, engine)
        labels = torch.tensor([sample.label for sample in samples], device=engine.device)
        problem = pose(*self.pair.agents(engine), view, labels, crew.clock)
        answers = [self.answer(sample) for sample in samples]
        answers = [a._replace(delta=None if a.delta is None else view.flatten(a.delta)) for a in answers]
        found = levels.level_round(problem, plan, answers, 256, AsSaved(view))
        for row, (sample, answer) in enumerate(zip(samples, found, strict=True)):
            state = self.progress[sample]
            cut_short = crew.clock.left() <= 0
            state = state._replace(norm=answer.norm) if cut_short else state.after(plan, answer.norm)
            grid = None if answer.delta is None else view.unflatten(answer.delta, row).clone()
            self.work.save(self.names[sample], state.record(answer._replace(delta=grid)))
            self.progress[sample] = state
        fooled = sum(state.norm < math.inf for state in list(self.progress.values()))
        status.update(f"{fooled} of {len(self.progress)} photos fooled, round: {plan.name}{crew.clock.note()}")

    def run(self, crew: Crew, status: Status) -> list[tuple[Sample, str]]:
        """Until every round is done or the clock stops. Gives the photos that were given up, with the reason."""
        faults = []
        for wave in schedule(self.progress, WAVE_BATCHES * crew.room * crew.workers, crew.clock):
            jobs = []
            for plan, due in wave.items():
                batches = [batch for worker in range(crew.workers) for batch in crew.pack(due[worker :: crew.workers])]
                jobs += [(partial(self.improve, plan, crew, status), batch) for batch in batches]
            for sample, reason in crew.run(jobs):
                del self.progress[sample]
                faults.append((sample, reason))
        return faults

    def ended(self) -> bool:
        return not any(state.next_plan() for state in self.progress.values())
