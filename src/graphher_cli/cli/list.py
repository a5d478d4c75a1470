"""`graphher list`."""

from graphher_cli.config.capabilities import GROUPS, descriptions
from graphher_cli.errors import UsageError, suggest


def run(arguments: list[str]) -> None:
    """Prints the options of the named groups, or of all groups."""
    for group in arguments:
        if group not in GROUPS:
            raise UsageError(f"Unknown group '{group}'. {suggest(group, GROUPS)}")
    for group in arguments or GROUPS:
        print(f"{group}:")
        for name, description in descriptions(group).items():
            print(f"  {name:<22}{description}")
