"""The time that `solve` spends outside the search, which a GPU would wait for.

python benchmarks/overhead.py SPLIT out.zip [the options of solution.py]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from double_agent import solution


def timed(owner: object, name: str, clock: Callable[[], float]) -> list[float]:
    """From now on, the seconds of each call to this function."""
    seconds = []
    function = getattr(owner, name)

    def call(*args: Any) -> Any:
        started = clock()
        try:
            return function(*args)
        finally:
            seconds.append(clock() - started)

    setattr(owner, name, call)
    return seconds


def main() -> int:
    plays = timed(solution.Run, "play", time.thread_time)
    parts = (solution.Batch, "__init__"), (solution, "pose"), (solution, "stack_deltas"), (solution, "as_answers")
    moves = [timed(owner, name, time.thread_time) for owner, name in parts]  # to the search's tensors, and back
    rounds = timed(solution.Task, "record", time.thread_time)
    saves = timed(solution.Run, "save", time.monotonic)
    code = solution.main()

    host = sum(map(sum, moves)) + sum(rounds)
    print(
        f"host: {1000 * host / len(rounds):.1f} ms for one answer's round, {host / sum(plays):.1%} of the rounds' time"
    )
    print(f"saving: {sum(saves):.1f} s, {sum(saves) / (time.monotonic() - solution.LAUNCHED):.1%} of the run")
    return code


if __name__ == "__main__":
    sys.exit(main())
