"""`graphher resume`."""

from graphher_cli.cli.run_arguments import parse_run_arguments, set_key
from graphher_cli.config.capabilities import GROUPS
from graphher_cli.config.composer import Composer
from graphher_cli.config.limits import require_within_limits
from graphher_cli.config.settings import Settings
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.launch import launch, result_line
from graphher_cli.training.stdout import print_result


def run(arguments: list[str]) -> None:
    """Continues a run with its stored config and the given overrides."""
    path, values, _ = parse_run_arguments("resume", arguments)
    config = RunFolder(path).read_config()
    if (loggers := values.pop("logger", None)) is not None:
        # A logger that the run already has keeps its options, and a new one gets its defaults.
        names = ",".join(map(str, loggers if isinstance(loggers, list) else [loggers]))
        chosen = Composer().compose([f"logger=[{names}]"]).logger
        config["logger"] = {name: config["logger"].get(name) or dict(chosen[name]) for name in chosen}
    for key, value in values.items():
        if key in (*GROUPS, "run_dir"):
            raise UsageError(f"resume cannot change {key}. Move the folder, or start a new run with init_from.")
        set_key(config, key, value)
    require_within_limits(values)
    settings = Settings.checked(config | {"run_dir": path})
    print_result(result_line(launch(settings, ["graphher", "resume", *arguments])))
