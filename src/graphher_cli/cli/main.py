"""The dispatcher. It imports a command's module only when that command runs."""

import importlib
import os
import pkgutil
import re
import sys
import warnings
from typing import NoReturn

from graphher_cli.cli.help import COMMANDS, command_help, overview
from graphher_cli.errors import RunFailed, RunInterrupted, UsageError, cause_of, suggest
from graphher_cli.processes import end_descendants_at_exit
from graphher_cli.stdout import only_results_on_stdout, private_stdout

FUNCTIONS = {
    **{command: f"train:{command}" for command in ("train", "check", "resume")},
    **{command: f"play:{command}" for command in ("video", "record", "export")},
    "eval": "play:evaluate",
    "list": "help:list_options",
    "report": "report:run",
    "completion": "completion:run",
}
# These commands run no env and none of a user's code, so all that they print is a result.
PLAIN_COMMANDS = ("completion", "list", "report")
SIGINT, SIGPIPE = 2, 13  # Windows has no name for the second.


def dispatch(arguments: list[str]) -> None:
    """Runs the command that the first argument names."""
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "help"):
        print(command_help(rest[0]) if rest and rest[0] in COMMANDS else overview())
    elif command == "--version":
        print("graphher", importlib.import_module("importlib.metadata").version("graphher"))
    elif "=" in command:
        raise UsageError(f"A command comes first, as in: graphher train {command}")
    elif command not in COMMANDS:
        raise UsageError(f"Unknown command '{command}'. {suggest(command, COMMANDS)}")
    elif "-h" in rest or "--help" in rest:
        print(command_help(command))
    elif command in PLAIN_COMMANDS:
        pkgutil.resolve_name(f"graphher_cli.cli.{FUNCTIONS[command]}")(rest)
    else:
        from graphher_cli.importing import importing_libraries

        with only_results_on_stdout():
            with importing_libraries():
                function = pkgutil.resolve_name(f"graphher_cli.cli.{FUNCTIONS[command]}")
            function(rest)


def exit_status(arguments: list[str]) -> int:
    """Runs a command in this process, prints any error without a traceback, and returns the exit status."""
    try:
        dispatch(arguments)
    except BrokenPipeError:  # The reader has gone, as after `| head`.
        return 128 + SIGPIPE
    except (UsageError, RunFailed, OSError, SystemExit) as error:
        if os.environ.get("GRAPHHER_TRACEBACK"):
            raise
        print(f"error: {cause_of(error) if isinstance(error, SystemExit) else error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except RunInterrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "signal_number", SIGINT)
    return 0


def _warning_line(message: object, *_: object, **__: object) -> str:
    """A warning without its source line, and without the colour and the prefix that Gymnasium gives its own."""
    return "warning: " + re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message)) + "\n"


def main() -> NoReturn:
    """The entry point of the `graphher` program."""
    if not os.environ.get("GRAPHHER_TRACEBACK"):
        warnings.formatwarning = _warning_line
    if sys.argv[1:2] and sys.argv[1] in COMMANDS.keys() - PLAIN_COMMANDS:
        end_descendants_at_exit()
    with private_stdout():
        status = exit_status(sys.argv[1:])
    sys.exit(status)
