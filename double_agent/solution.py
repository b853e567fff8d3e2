"""In a checkout this stands for the root's solution.py. In the wheel, that file takes its place."""

from solution import *  # noqa: F403
