"""A stored run's policy as an MP4 or a GIF."""

from pathlib import Path

from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.agent.threads import torch_threads
from graphher_cli.envs.outcomes import Outcome
from graphher_cli.errors import RunFailed, UsageError
from graphher_cli.runs.files import output_file
from graphher_cli.video.camera import explain, record
from graphher_cli.video.files import gif_of


def write_video(
    saved: SavedRun, out: Path, episodes: int = 3, seed: int | None = None, fps: float | None = None
) -> list[Outcome]:
    """Records episodes to `out`, and gives their outcomes. Without `seed`, they start as the run's evaluations do."""
    with output_file(out, ".mp4", ".gif") as partial, torch_threads(saved.settings.threads):
        try:
            outcomes = record(
                saved.build_env, lambda env, on_step: saved.play(env, episodes, seed, on_step), partial, fps
            )
        except (UsageError, RunFailed):
            raise
        except Exception as error:
            raise RunFailed(f"The recording failed: {explain(error)}") from error
        if out.suffix.lower() == ".gif":
            partial.write_bytes(gif_of(partial))
    return outcomes
