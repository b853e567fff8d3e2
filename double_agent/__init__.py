"""The smallest perturbations that make two image classifiers disagree, and token attacks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from double_agent.pair.search import Disagreement, disagree
    from double_agent.solution import solve
    from double_agent.tokens.attack import TokenResult, token_attack

__version__ = "0.1.0"
__all__ = ["Disagreement", "TokenResult", "disagree", "solve", "token_attack"]


def __getattr__(name: str) -> object:
    """Import on first use, so that `double-agent --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "solution" if name == "solve" else "tokens.attack" if "token" in name.lower() else "pair.search"
    return getattr(import_module(f"{__name__}.{home}"), name)
