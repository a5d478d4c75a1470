"""`graphher video`: records a run's policy as an MP4 or a GIF."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from graphher_cli.cli.run_arguments import parse_run_arguments, with_env_overrides
from graphher_cli.config.sections import Section
from graphher_cli.config.settings import Episodes, Seed
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.stdout import print_result


class VideoOptions(Section):
    """The command's `key=value` options, beside those that change the env."""

    out: str | None = None
    episodes: Episodes = 3
    seed: Seed | None = None
    model: Literal["best", "latest"] = "best"
    fps: Annotated[float, Field(ge=0.1, le=1000)] | None = None


def run(arguments: list[str]) -> None:
    """Records the run that the arguments name, and prints each episode's outcome."""
    path, values, _ = parse_run_arguments("video", arguments)
    folder = RunFolder(path)
    config = with_env_overrides(folder.read_config(), values)
    options = VideoOptions.checked(values)
    from graphher_cli.agent.saved_run import SavedRun
    from graphher_cli.video.camera import verdict, write_video

    out = folder.path / "video.mp4" if options.out is None else Path(options.out).expanduser()
    saved = SavedRun(path, options.model, config)
    for number, outcome in enumerate(write_video(saved, out, options.episodes, options.seed, options.fps), 1):
        word, _ = verdict(outcome)
        print_result(f"episode {number}: {word}, return {outcome['return']:.2f} in {outcome['length']} steps")
    print_result(f"Video of the policy of step {saved.step:,}: {out}")
