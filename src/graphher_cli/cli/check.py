"""`graphher check`."""

from graphher_cli.config.request import Request
from graphher_cli.config.yaml_files import dump_yaml
from graphher_cli.errors import UsageError
from graphher_cli.training.stdout import print_result


def run(arguments: list[str]) -> None:
    """Checks a config on its env as `train` would, and prints what was found. It writes no file."""
    request = Request.parse(arguments)
    if request.multirun:
        raise UsageError("check takes one config. A sweep checks all of its jobs before it starts any.")
    if request.show not in (None, "job"):
        raise UsageError(f"With check, --cfg takes only job, not '{request.show}'.")
    draft = request.draft()
    from graphher_cli.scenes.scene import claims_of
    from graphher_cli.training.checks import check
    from graphher_cli.training.summary import summary

    with check(draft) as checked:
        if request.show:
            print_result(dump_yaml(checked.settings.as_config()), end="")
            return
        steps = f"{checked.probe.steps} random steps in {checked.probe.episodes} whole episodes"
        verdict = f"{steps}, then an evaluation step, a rollout, an update and a checkpoint; ready to train"
        print_result(summary(checked, checked=verdict))
    if scene := checked.settings.scene:
        print_result(
            "\n# To declare this scene or correct it, save these lines as my.yaml and pass --config-name my.yaml."
        )
        print_result(dump_yaml({"scene": claims_of(scene)}).rstrip())
