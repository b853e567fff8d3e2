"""The paper's experiments and its printed robust accuracies (Joshi, Jagatap and Hegde, 2021)."""

from typing import NamedTuple

from double_agent.inputs.models import Victim
from double_agent.tokens.attack import PAPER_STEP, Series
from double_agent.tokens.batch import Threat


class Experiment(NamedTuple):
    title: str
    patch: int
    budget: int
    linf: int | None = None

    def series_key(self, method: str) -> tuple[str, Threat]:
        return method, Threat(self.patch, self.linf, unclipped=method == "paper")


def tokens(budget: int) -> str:
    return "1 token" if budget == 1 else f"{budget} tokens"


EXPERIMENTS = [
    *(Experiment(tokens(budget), 16, budget) for budget in (1, 2, 5, 10, 20, 40)),
    *(Experiment(f"5 patches of side {patch}", patch, 5) for patch in (1, 4, 8, 16)),
    *(Experiment(f"{tokens(budget)}, 1 grey level", 16, budget, 1) for budget in (1, 2, 5)),
    Experiment("256 pixels", 1, 256),
]

# In percent: the clean accuracy, then a figure for each experiment above.
PRINTED = {
    "vit_base_patch16_224": "88.70 13.62 0.9 0 0 0 0 71.09 55.15 9.30 0 68.77 50.83 15.28 5.98",
    "vit_base_patch16_384": "90.03 1.33 0 0 0 0 0 68.77 31.89 0.06 0 53.48 28.57 4.98 3.32",
    "deit_base_patch16_224": "85.71 17.27 0.9 0 0 0 0 78.40 68.77 8.31 0 72.42 46.84 6.31 4.65",
    "deit_base_distilled_patch16_224": "87.70 17.94 0 0 0 0 0 83.72 68.10 12.29 0 68.77 54.15 16.61 14.95",
    "resnet101d": "85.71 49.50 32.22 8.64 1.66 0.33 0 75.08 64.78 38.87 8.64 69.10 55.14 32.89 23.59",
    "resnet50": "85.38 19.90 4.65 0.33 0 0 0 62.12 40.53 11.96 0.33 67.44 55.81 31.22 13.95",
    "wide_resnet101_2": "87.04 26.57 9.96 0.66 0 0 0 44.85 28.24 9.63 0.66 54.81 32.89 11.62 1.33",
    "mixer_b16_224": "83.78 26.91 5.31 0 0 0 0 76.41 54.49 17.61 5.31 63.78 37.87 5.98 5.98",
}
# The weights that timm gave for those names in 2021.
TAGS = ("augreg_in21k_ft_in1k",) * 2 + ("fb_in1k",) * 2 + ("ra2_in1k", "ram_in1k", "tv_in1k", "goog_in21k_ft_in1k")
MODELS = [f"{name}.{tag}" for name, tag in zip(PRINTED, TAGS, strict=True)]
COLUMNS = ("paper", "race")
MIXED_NORM_STEP = 0.01  # in the authors' exps_mixednorm.sh
RESNET_50_STEP = 0.2  # in their exps_maxpatch.sh. The paper's text gives it to ResNet-101 instead


def step_for(victim: Victim, threat: Threat) -> float:
    """In the authors' mixed-norm runs the bound has no effect, so only their shorter step sets them apart."""
    if threat.unclipped and threat.linf:
        return MIXED_NORM_STEP
    return RESNET_50_STEP if victim.architecture == "resnet50" else PAPER_STEP


def printed(victim: Victim) -> list[str]:
    """The clean accuracy, then a figure for each experiment; dashes if the paper has not got this model."""
    figures = "" if victim.checkpoint else PRINTED.get(victim.architecture, "")
    return figures.split() or ["-"] * (1 + len(EXPERIMENTS))


def printed_figure(victim: Victim, threat: Threat, budget: int) -> str:
    settings = zip(EXPERIMENTS, printed(victim)[1:], strict=True)
    return next((figure for (_, *setting), figure in settings if setting == [threat.patch, budget, threat.linf]), "-")


def study_series() -> list[Series]:
    budgets: dict[tuple[str, Threat], set[int]] = {}
    for method in COLUMNS:
        for experiment in EXPERIMENTS:
            budgets.setdefault(experiment.series_key(method), set()).add(experiment.budget)
    return [Series(method, threat, tuple(sorted(values))) for (method, threat), values in budgets.items()]
