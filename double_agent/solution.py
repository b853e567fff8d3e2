"""In a checkout this stands for the root's solution.py. In the wheel, that file takes its place.

It is found by its path, since `import solution` would find a contestant's own file first.
"""

import sys
import typing
from importlib.machinery import SourceFileLoader
from pathlib import Path

if typing.TYPE_CHECKING:
    from solution import *  # noqa: F403
else:
    __file__ = str(Path(__file__).resolve().parent.parent / "solution.py")
    SourceFileLoader(__name__, __file__).exec_module(sys.modules[__name__])
