"""Look into TFRecord shards, check them, count them, and rewrite them."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import printable

# Each is a module here with `add_arguments` and `run`; its docstring is its help.
_COMMANDS = ("inspect", "preview", "verify", "index", "reshard", "check")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 0, 1 if it found a fault in the data, or 2 if it can't run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = _run(argv)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError) as error:
        _say("error", error)
        return 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "unrecognized" in message or "required: URLS" in message:
            message += " (put -- before a file whose name starts with a dash)"
        super().error(printable(message))


def _run(argv: Sequence[str] | None) -> int:
    parser = _Parser(prog="wds-tfrec", description=__doc__)
    parser.add_argument("--version", action="store_true", help="show the version and active code")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    if arguments.version:
        return _show_version()
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return 2
    return arguments.run(arguments)


def _show_version() -> int:
    from .. import format, images

    print(f"wds-tfrec {__version__}")
    for job, path in {**format.active_paths(), **images.active_paths()}.items():
        print(f"  {job}: {path}")
    return 0


def _say(level: str, message: object) -> None:
    line = str(message).replace("\n  ", " | ")  # such as the lines that a pipe: command wrote
    print(f"wds-tfrec: {level}: {printable(line)}", file=sys.stderr)
