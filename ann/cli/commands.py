"""Parse the command line, and convert errors to messages and exit statuses."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from ann import __version__
from ann.cli import devices, evaluate, explain, export, predict, train
from ann.cli.output import discard_output, use_utf8_streams, write_output
from ann.utils.launcher import is_non_root_rank

COMMANDS = {
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "explain": explain,
    "export": export,
    "devices": devices,
}
EXIT_FAILURE = 1


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ann", description="Train fully connected neural networks.")
    parser.add_argument("--version", action="version", version=f"ann {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = module.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(subparser)
    return parser


def run_command(argv: Sequence[str] | None) -> int:
    use_utf8_streams()
    arguments = _parse_arguments(argv)
    log, handler = logging.getLogger("ann"), logging.StreamHandler(sys.stderr)
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        COMMANDS[arguments.command].run(arguments)
        write_output("")  # flushes
    except BrokenPipeError:
        discard_output()
        return EXIT_FAILURE
    except (ValueError, OSError, MemoryError) as error:
        if not (arguments.command == "train" and is_non_root_rank(arguments.mpi)):
            print(f"ann {arguments.command}: {_format_error(error)}", file=sys.stderr)
        return EXIT_FAILURE
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
    return 0


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Under MPI, only the root rank prints help and usage errors."""
    if not is_non_root_rank(None):
        return build_parser().parse_args(argv)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return build_parser().parse_args(argv)


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"Out of memory. Use fewer rows, or reduce --hidden or --batch-size. {error}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)
