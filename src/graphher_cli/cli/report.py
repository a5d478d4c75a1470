"""`graphher report`."""

import os
from pathlib import Path

import yaml

from graphher_cli.errors import UsageError, suggest
from graphher_cli.reports.report import TITLE, write_report


def run(arguments: list[str]) -> None:
    """Writes the report on the folders that `arguments` name, and prints its table."""
    options = {"out": "report", "threshold": "0.9", "title": TITLE, "labels": ""}
    directories = []
    for word in arguments:
        key, equals, value = word.partition("=")
        # A path may hold an equals sign. Unlike Path.exists, this does not raise on a long title.
        if os.path.exists(word) or not (equals or word.startswith("-")):  # noqa: PTH110
            directories.append(Path(word))
        elif key in options:
            options[key] = value
        else:
            raise UsageError(f"'{word}' is neither a folder nor an option. {suggest(key, options)}")
    try:
        threshold = float(options["threshold"])
    except ValueError:
        raise UsageError(f"threshold must be a success rate such as 0.9, not '{options['threshold']}'.") from None
    out = Path(options["out"]).expanduser()
    labels = _read_labels(Path(options["labels"]).expanduser()) if options["labels"] else None
    print(write_report(directories, out, threshold, title=options["title"], labels=labels))
    print(f"\nReport: {out / 'report.html'}")


def _read_labels(path: Path) -> dict[str, str]:
    """Reads a YAML file of `name: new name` lines. All of it stays text, also `1.10` and `no`."""
    try:
        labels = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"Cannot read labels='{path}': {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"labels='{path}' is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(labels, dict) or not all(isinstance(text, str) for text in labels.values()):
        raise UsageError(f"labels='{path}' must hold lines such as `buffer=her: Hindsight`. Quote text with brackets.")
    return labels
