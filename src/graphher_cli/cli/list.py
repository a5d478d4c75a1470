"""`graphher list`."""

from importlib.resources import files

from graphher_cli.errors import UsageError, suggest

GROUPS = ("env", "buffer", "algo", "policy", "logger", "experiment")


def descriptions(group: str) -> dict[str, str]:
    """Each option's first comment."""
    found = {}
    for file in sorted((files("graphher_cli.conf") / group).iterdir(), key=lambda file: file.name):
        comments = (line[2:] for line in file.read_text("utf-8").splitlines() if line.startswith("# "))
        found[file.name.removesuffix(".yaml")] = next(text for text in comments if not text.startswith("@"))
    return found


def run(arguments: list[str]) -> None:
    for group in arguments:
        if group not in GROUPS:
            raise UsageError(f"Unknown group '{group}'. {suggest(group, GROUPS)}")
    for group in arguments or GROUPS:
        print(f"{group}:")
        for name, description in descriptions(group).items():
            print(f"  {name:<22}{description}")
