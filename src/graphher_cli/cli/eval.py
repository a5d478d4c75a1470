"""`graphher eval`."""

import copy
import os
import sys
from typing import Literal

from graphher_cli.agent import evaluation
from graphher_cli.agent.agent import torch_threads
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.cli.run_arguments import parse_run_arguments, with_env_overrides
from graphher_cli.config.sections import Section
from graphher_cli.config.settings import Episodes, Seed
from graphher_cli.errors import RunFailed, UsageError, brief
from graphher_cli.runs.files import to_json
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.stdout import print_result


class EvalOptions(Section):
    """The keys that `eval` takes, besides those under `env`."""

    episodes: Episodes = 100
    seed: Seed | None = None
    model: Literal["best", "latest"] = "best"
    deterministic: bool = True


def run(arguments: list[str]) -> None:
    """Plays a stored policy, and prints its results as a line or as JSON."""
    path, values, flags = parse_run_arguments("eval", arguments, ("--json", "--render"))
    stored = RunFolder(path).read_config()
    config = with_env_overrides(copy.deepcopy(stored), values)
    options = EvalOptions.checked(values)
    live = "--render" in flags
    if live and sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UsageError("--render needs a display, and there is none. Use graphher video.")
    saved = SavedRun(path, options.model, config)
    with (
        torch_threads(saved.settings.threads),
        saved.build_env(**({"render_mode": "human"} if live else {})) as env,
    ):
        try:
            in_workers = config == stored and not live  # A changed env may not have independent episodes.
            outcomes = saved.play(
                env, options.episodes, options.seed, deterministic=options.deterministic, in_workers=in_workers
            )
        except UsageError:
            raise
        except Exception as error:
            raise RunFailed(f"The evaluation failed: {brief(error)}") from error
    info_keys = saved.settings.log.info_keys
    result = {"step": saved.step, **evaluation.summarise(outcomes, info_keys)}
    line = f"Policy of step {saved.step:,}: {evaluation.describe(result, info_keys)}"
    print_result(to_json(result) if "--json" in flags else line)
