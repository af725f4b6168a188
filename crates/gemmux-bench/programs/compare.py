"""Times whole programs as they are and under `gemmux run`, in turn, and compares their results."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from programs import PROGRAMS

WARM_UP_STEPS = 2
# Short steps get more rounds, since each is more easily disturbed.
LEAST_SECONDS = 3
# A BLAS's threads spin for a while after their last call, and would slow the other side.
PAUSE_SECONDS = {"gpu": 0.0, "host": 0.3, "cpu": 0.3}


class Side:
    """A running program, whose kernels are cached in the given folder."""

    def __init__(self, stack: ExitStack, prefix: list[str], name: str, cache: Path) -> None:
        script = str(Path(__file__).with_name("programs.py"))
        command = [*prefix, sys.executable, "-W", "ignore", script, name]
        variables = os.environ | {"CUDA_CACHE_PATH": str(cache), "GEMMUX_CACHE_DIR": str(cache)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=variables, **pipes))
        # Programs set up one at a time, because their BLAS threads would starve each other.
        self.answer()

    def answer(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline() or sys.exit("the program has failed"))

    def step(self, pause: float) -> tuple[float, list[float]]:
        time.sleep(pause)
        print(file=self.process.stdin, flush=True)
        seconds, result = self.answer()
        return seconds, result


def compare(name: str, pause: float, options: argparse.Namespace) -> float:
    under = [options.gemmux, "run", *(["--report"] if options.report else []), "--"]
    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stock, ours = (
            Side(stack, [], name, caches / "stock"),
            Side(stack, under, name, caches / "ours"),
        )
        # Another process starts with the kernels that ours has compiled. Before them all, one more
        # brings the libraries' files into memory, which would otherwise slow the first alone.
        warm = [Side(stack, under, name, caches / "ours")] if options.first_step else []
        primer = [Side(stack, [], name, caches / "primer")] if options.first_step else []
        sides = [*primer, stock, ours, *warm]
        firsts = [side.step(pause) for side in sides][len(primer) :]
        rounds: list[list[float]] = []
        end = time.perf_counter() + LEAST_SECONDS
        while len(rounds) < WARM_UP_STEPS + options.rounds or time.perf_counter() < end:
            rounds.append([side.step(pause)[0] for side in (stock, ours)])
    timed = rounds[WARM_UP_STEPS:]
    theirs, mine = (statistics.median(column) for column in zip(*timed, strict=True))
    difference = math.dist(firsts[0][1], firsts[1][1]) / math.hypot(*firsts[0][1])
    first = " / ".join(f"{seconds:.2f}" for seconds, _ in firsts)
    cells = [name, f"{theirs * 1e3:.1f}", f"{mine * 1e3:.1f}", f"{theirs / mine:.2f}x"]
    print("|", " | ".join([*cells, f"{difference:.0e}", first]), "|", flush=True)
    return theirs / mine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help=f"programs, or suites: {', '.join(PROGRAMS)}")
    parser.add_argument("--gemmux", default="gemmux", help="the path of the gemmux program")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--report", action="store_true", help="show which calls are taken")
    parser.add_argument("--first-step", action="store_true", help="also time it with a warm cache")
    options = parser.parse_args()
    every = [(suite, name) for suite, names in PROGRAMS.items() for name in names]
    if unknown := set(options.names).difference(*every):
        parser.error(f"no {unknown.pop()!r}: use one of {', '.join(name for _, name in every)}")

    first = "stock / cold / warm" if options.first_step else "stock / cold"
    print(f"| Program | Stock, ms | gemmux, ms | Speed | Difference | First step, s: {first} |")
    print("|---|---:|---:|---:|---:|---|")
    chosen = [pair for pair in every if set(pair) & set(options.names)]
    speeds = [compare(name, PAUSE_SECONDS[suite], options) for suite, name in chosen]
    mean, median = statistics.geometric_mean(speeds), statistics.median(speeds)
    print(f"\ngeometric mean {mean:.2f}x, median {median:.2f}x, worst {min(speeds):.2f}x")


if __name__ == "__main__":
    main()
