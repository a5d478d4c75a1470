"""`graphher train`."""

import contextlib

from omegaconf import OmegaConf

from graphher_cli.config.composer import Composer
from graphher_cli.config.request import Request
from graphher_cli.config.yaml_files import dump_yaml
from graphher_cli.errors import UsageError
from graphher_cli.importing import importing_libraries
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.stdout import print_result


def train_one(arguments: list[str]) -> RunFolder:
    """Trains a single run. The ML stack is imported late, so that a mistyped key is answered at once."""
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


def run(arguments: list[str]) -> None:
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
