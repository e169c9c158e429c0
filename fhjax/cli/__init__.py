"""The `fhjax` command. It imports JAX only after it has parsed the arguments."""

import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from fhjax.cli.options import build_parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: With status 1 for invalid input, 2 for a usage error, 130 after SIGINT or
            SIGTERM, and 141 if standard output is closed.
    """
    arguments = build_parser().parse_args(argv)
    # JAX creates many long-lived objects. Garbage collection over them, also at exit, takes 1 s.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Handle SIGTERM like SIGINT, so that a sweep saves a checkpoint when a scheduler stops it.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        importlib.import_module(f"fhjax.cli.{arguments.command}_command").run_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError) as error:
        sys.exit(f"fhjax: error: {error}")
    except KeyboardInterrupt:
        resumes = arguments.command == "sweep" and arguments.out
        print("fhjax: stopped" + (". The same command resumes" if resumes else ""), file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
