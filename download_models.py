"""Fetch the contest's two models, and with `--data` an official split.

python download_models.py --data lbB
"""

import sys

from double_agent.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("download"))
