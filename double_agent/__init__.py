"""The smallest perturbations that make two image classifiers disagree, and token attacks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from double_agent.contest.student import Contest
    from double_agent.pair.search import Disagreement, disagree
    from double_agent.solution import solve
    from double_agent.tokens.attack import TokenResult, token_attack

__version__ = "0.1.0"
HOMES = {
    "Contest": "contest.student",
    "Disagreement": "pair.search",
    "TokenResult": "tokens.attack",
    "disagree": "pair.search",
    "solve": "solution",
    "token_attack": "tokens.attack",
}
__all__ = ["Contest", "Disagreement", "TokenResult", "disagree", "solve", "token_attack"]


def __getattr__(name: str) -> object:
    """Import on first use, so that `double-agent --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{HOMES[name]}"), name)
