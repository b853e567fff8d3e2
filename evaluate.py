"""Score a submission by the official grader's rules.

python evaluate.py data/lbB out.zip
"""

import sys

from double_agent.cli import run_command
from double_agent.scoring import build_preds, compute_score

__all__ = ["build_preds", "compute_score"]

if __name__ == "__main__":
    sys.exit(run_command("evaluate"))
