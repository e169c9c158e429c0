"""The seed count and run length of the deep experiments, and their command line."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from experiments.report import Result, print_results


class Scale(NamedTuple):
    seed_count: int = 10
    length_fraction: float = 1.0  # of each run's full length

    def scale_length(self, length: int) -> int:
        return round(length * self.length_fraction)


QUICK = Scale(seed_count=2, length_fraction=0.1)


def run_command_line(*experiments: Callable[[Path, Scale], Iterable[Result]]) -> None:
    parser = argparse.ArgumentParser(description="Run experiments with networks.")
    parser.add_argument("--out", type=Path, default=Path("runs/figures"), help="output directory")
    parser.add_argument("--quick", action="store_true", help="2 seeds and a tenth of each run")
    arguments = parser.parse_args()
    print_results((), arguments.out, QUICK if arguments.quick else Scale(), serial=experiments)
