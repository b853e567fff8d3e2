"""The smallest perturbations that make two image classifiers disagree, and token attacks."""

# Lazily, so that `double-agent --help` does not wait for torch.
lazy from double_agent.contest.student import Contest
lazy from double_agent.pair.search import Disagreement, disagree
lazy from double_agent.solution import solve
lazy from double_agent.tokens.attack import TokenResult, token_attack

__version__ = "0.1.0"
__all__ = ["Contest", "Disagreement", "TokenResult", "disagree", "solve", "token_attack"]
