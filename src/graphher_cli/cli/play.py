"""`eval`, `video`, `record` and `export`, which use a stored policy. They check their arguments before slow imports."""

import copy
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat

from graphher_cli.cli.run_arguments import parse_run_arguments, with_env_overrides
from graphher_cli.config.sections import Section
from graphher_cli.config.settings import Episodes, Seed
from graphher_cli.config.tasks import require_task, task_config, task_entries
from graphher_cli.errors import RunFailed, UsageError, brief
from graphher_cli.importing import importing_libraries
from graphher_cli.runs.files import to_json
from graphher_cli.runs.folder import RunFolder
from graphher_cli.stdout import print_result

EXPORT_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


class PlayOptions(Section):
    """The keys of every command that plays episodes, besides those under `env`."""

    seed: Seed | None = None
    model: Literal["best", "latest"] = "best"
    task: str | None = None


def _stored_config(path: str, values: dict[str, Any], needs_task: bool = True) -> dict[str, Any]:
    """The run's config, narrowed to the `task` among `values`."""
    config, task = RunFolder(path).read_config(), None if values.get("task") is None else str(values["task"])
    if needs_task:
        require_task(list(task_entries(config.get("env", {}))), task)
    return task_config(config, task)


class EvalOptions(PlayOptions):
    """The further keys of `eval`."""

    episodes: Episodes = 100
    deterministic: bool = True


def evaluate(arguments: list[str]) -> None:
    """Plays a stored policy, and prints its results as a line or as JSON."""
    path, values, flags = parse_run_arguments("eval", arguments, ("--json", "--render"))
    stored = _stored_config(path, values, needs_task=False)
    config = with_env_overrides(copy.deepcopy(stored), values)
    options = EvalOptions.checked(values)
    live = "--render" in flags
    if live and sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UsageError("--render needs a display, and there is none. Use graphher video.")
    with importing_libraries():
        from graphher_cli.agent import evaluation
        from graphher_cli.agent.agent import torch_threads
        from graphher_cli.agent.saved_run import SavedRun

    saved = SavedRun(path, options.model, config, options.task)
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
    line += evaluation.describe_parts(result.get("tasks", {}), info_keys)
    print_result(to_json(result) if "--json" in flags else line)


class VideoOptions(PlayOptions):
    """The further keys of `video`."""

    out: str | None = None
    episodes: Episodes = 3
    fps: Annotated[float, Field(ge=0.1, le=1000)] | None = None


def video(arguments: list[str]) -> None:
    """Records the run that the arguments name, and prints each episode's outcome."""
    path, values, _ = parse_run_arguments("video", arguments)
    folder = RunFolder(path)
    config = with_env_overrides(_stored_config(path, values), values)
    options = VideoOptions.checked(values)
    from graphher_cli.agent.saved_run import SavedRun
    from graphher_cli.video.camera import verdict, write_video

    out = folder.path / "video.mp4" if options.out is None else Path(options.out).expanduser()
    saved = SavedRun(path, options.model, config, options.task)
    for number, outcome in enumerate(write_video(saved, out, options.episodes, options.seed, options.fps), 1):
        word, _ = verdict(outcome)
        print_result(f"episode {number}: {word}, return {outcome['return']:.2f} in {outcome['length']} steps")
    print_result(f"Video of the policy of step {saved.step:,}: {out}")


class RecordOptions(PlayOptions):
    """The further keys of `record`."""

    out: str | None = None
    episodes: Episodes = 100
    noise: NonNegativeFloat = 0.0
    format: Literal["minari", "lerobot"] = "minari"


def record(arguments: list[str]) -> None:
    """Records the run that the arguments name, and prints how well its episodes went."""
    path, values, _ = parse_run_arguments("record", arguments)
    config = with_env_overrides(_stored_config(path, values), values)
    options = RecordOptions.checked(values)
    if not options.out:
        raise UsageError("record needs a folder for the dataset: graphher record RUN out=DIR")
    from graphher_cli.agent import evaluation
    from graphher_cli.agent.saved_run import SavedRun
    from graphher_cli.demos import recording

    saved, out = SavedRun(path, options.model, config, options.task), Path(options.out).expanduser()
    outcomes = recording.record(saved, out, options.episodes, options.noise, options.seed, options.format)
    print_result(f"Policy of step {saved.step:,}: {evaluation.describe(evaluation.summarise(outcomes))}")
    print_result(f"Dataset of {sum(outcome['length'] for outcome in outcomes):,} steps: {out}")


class ExportOptions(Section):
    """The keys that `export` takes."""

    out: str | None = None
    task: str | None = None
    model: Literal["best", "latest"] = "best"
    bare: bool | None = None  # whether the file holds `env.goal`; None leaves that to the run


def export(arguments: list[str]) -> None:
    """Exports the run that the arguments name, and prints the file's inputs and output."""
    path, values, _ = parse_run_arguments("export", arguments)
    options = ExportOptions.checked(values)
    folder = RunFolder(path)
    info = folder.read_info()  # A wrong path is refused here, before the slow imports.
    bare = info.get("exports_bare", True) if options.bare is None else options.bare
    try:
        from graphher_cli.export.export import write_onnx
    except ModuleNotFoundError as error:
        if error.name not in EXPORT_PACKAGES:
            raise
        raise UsageError(f"export needs {error.name}. Install it with: pip install '.[export]'") from None
    from graphher_cli.agent.saved_run import SavedRun

    out = folder.path / "policy.onnx" if options.out is None else Path(options.out).expanduser()
    saved = SavedRun(path, options.model, _stored_config(path, values), options.task)
    print_result(f"{write_onnx(saved, out, bare)}\nPolicy of step {saved.step:,}: {out}")
