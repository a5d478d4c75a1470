"""`train`, `check` and `resume`. They import the ML stack late, so that a mistyped key is answered at once."""

import contextlib

from omegaconf import OmegaConf

from graphher_cli.cli.run_arguments import parse_run_arguments, set_key
from graphher_cli.config.capabilities import GROUPS
from graphher_cli.config.composer import Composer
from graphher_cli.config.limits import require_within_limits
from graphher_cli.config.request import Request
from graphher_cli.config.settings import Settings
from graphher_cli.config.yaml_files import dump_yaml
from graphher_cli.errors import UsageError
from graphher_cli.importing import importing_libraries
from graphher_cli.runs.folder import RunFolder
from graphher_cli.stdout import print_result


def train_one(arguments: list[str]) -> RunFolder:
    """Trains a single run."""
    request = Request.parse(arguments)
    if request.multirun or request.show:
        raise UsageError("graphher_cli.train trains one run. For -m or --cfg, use the command line.")
    draft = request.draft()
    with importing_libraries():
        from graphher_cli.training.launch import launch

    return launch(draft, ["graphher", "train", *arguments])


def _show(request: Request) -> None:
    """Prints the config that `--cfg` asks for, without a step in the env."""
    if request.show not in ("job", "hydra", "all"):
        raise UsageError(f"--cfg takes job, hydra or all, not '{request.show}'.")
    if request.show != "job":
        config = Composer(request.config_dir, request.config_name).compose(request.overrides)
        print_result(OmegaConf.to_yaml(OmegaConf.masked_copy(config, "hydra")), end="")
    if request.show == "hydra":
        return
    draft = request.draft()
    from graphher_cli.training.inspection import OpenEnv, read_spaces

    with contextlib.closing(OpenEnv()) as open_env:
        plan = read_spaces(draft, open_env)
    job = draft.settings(plan.facts, plan.scene.declared).as_config()
    if plan.scene.search:
        print_result("# Finding a scene moves the env, so it is left open. graphher check --cfg job settles it.")
        job["scene"] = "auto"
    print_result(dump_yaml(job), end="")


def train(arguments: list[str]) -> None:
    """Trains a run or, with `-m`, a sweep. With `--cfg`, it only prints the config."""
    request = Request.parse(arguments)
    if request.show:
        _show(request)
    elif request.multirun:
        from graphher_cli.sweeps.supervisor import run_sweep

        run_sweep(request, arguments)
    else:
        folder = train_one(arguments)
        from graphher_cli.training.launch import result_line

        print_result(result_line(folder))


def check(arguments: list[str]) -> None:
    """Checks a config on its env as `train` would, and prints what was found. It writes no file."""
    request = Request.parse(arguments)
    if request.multirun:
        raise UsageError("check takes one config. A sweep checks all of its jobs before it starts any.")
    if request.show not in (None, "job"):
        raise UsageError(f"With check, --cfg takes only job, not '{request.show}'.")
    draft = request.draft()
    from graphher_cli.scenes.claims import claims_of
    from graphher_cli.training import checks
    from graphher_cli.training.summary import summary

    with checks.check(draft) as checked:
        if request.show:
            print_result(dump_yaml(checked.settings.as_config()), end="")
            return
        steps = f"{checked.task.probe.steps} random steps in {checked.task.probe.episodes} whole episodes"
        verdict = f"{steps}, then an evaluation step, a rollout, an update and a checkpoint; ready to train"
        print_result(summary(checked, checked=verdict))
    if scene := checked.settings.scene:
        print_result(
            "\n# To declare this scene or correct it, save these lines as my.yaml and pass --config-name my.yaml."
        )
        print_result(dump_yaml({"scene": claims_of(scene)}).rstrip())


def resume(arguments: list[str]) -> None:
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
    with importing_libraries():
        from graphher_cli.training.launch import launch, result_line

    print_result(result_line(launch(settings, ["graphher", "resume", *arguments])))
