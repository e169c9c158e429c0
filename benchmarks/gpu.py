"""Print the GPU tables, most important first, and then run the tests on the GPU."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import jax
import joblib

from benchmarks.gpu_tables import TABLES
from benchmarks.report import describe_machine, print_table


def main() -> None:
    parts = [*TABLES, "tests"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--match", default="", help="only rows whose name contains this")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu"), help="directory for CSV files"
    )
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # CuPy and the tests share the GPU
    if jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU")
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    for name in arguments.parts:
        if name in TABLES:
            print_table(name, TABLES[name], arguments.match, arguments.out / f"{name}.csv")
    if "tests" in arguments.parts:
        options = (
            f"--numprocesses={joblib.cpu_count()}",
            f"--junitxml={arguments.out / 'tests.xml'}",
        )
        sys.exit(
            subprocess.call(
                [sys.executable, "-m", "pytest", "--quiet", "--dist=worksteal", *options]
            )
        )


if __name__ == "__main__":
    main()
