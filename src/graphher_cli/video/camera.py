"""Records episodes as video, under a caption that counts the steps and then shows the outcome."""

import contextlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from graphher_cli.agent.agent import torch_threads
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.envs.gl import mujoco_renderers, off_screen
from graphher_cli.envs.outcomes import OUTCOME, Outcome
from graphher_cli.envs.tasks.common import GREEN, INK, DrawnEnv
from graphher_cli.errors import RunFailed, UsageError
from graphher_cli.runs.files import output_file
from graphher_cli.video.files import gif_of, mp4_writer

RED = "#c8372d"
CAPTION_HEIGHT = 32
MIN_WIDTH = 384  # room for the caption; smaller frames are enlarged
OUTCOME_SECONDS = 1.0
DEFAULT_FPS = 30

OnStep = Callable[[dict[str, Any]], None]


def verdict(outcome: Outcome) -> tuple[str, str]:
    """An outcome's word and colour. With no success signal, it is how the episode ended."""
    if outcome["success"]:
        return "success", GREEN
    if outcome["failed"]:
        return "failed", RED
    return "terminated" if outcome["terminated"] else "truncated", INK


class Camera:
    """Writes an env's frames to an MP4. The first frame settles the video's size, and `files` closes the writer."""

    def __init__(self, env: gymnasium.Env, path: Path, fps: float | None, files: contextlib.ExitStack) -> None:
        self._env, self._path, self._files = env, path, files
        self._fps = fps or env.metadata.get("render_fps") or DEFAULT_FPS
        self._font = ImageFont.load_default(15)
        self._size: tuple[int, int] | None = None
        self._episode, self._step = 1, 0

    def on_step(self, info: dict[str, Any]) -> None:
        """Takes a frame. An episode's last frame is held for a while, with its outcome in the caption."""
        view = self._view()
        if self._size is None:
            zoom = math.ceil(MIN_WIDTH / view.width)
            width, height = (2 * math.ceil(side * zoom / 2) for side in view.size)  # H.264 needs even sides.
            self._size = width, height
            self._write = self._files.enter_context(mp4_writer(self._path, (width, height + CAPTION_HEIGHT), self._fps))
        view = view.resize(self._size, Image.Resampling.NEAREST)
        progress = f"episode {self._episode}, step {self._step}"
        if OUTCOME not in info:
            self._write(self._captioned(view, progress, "", INK))
            self._step += 1
            return
        word, colour = verdict(info[OUTCOME])
        last = self._captioned(view, progress, f"{word}, return {info[OUTCOME]['return']:.4g}", colour)
        for _ in range(max(round(OUTCOME_SECONDS * self._fps), 1)):
            self._write(last)
        self._episode += 1
        self._step = 0

    def _view(self) -> Image.Image:
        fix = "It must give a (height, width, 3) uint8 array for render_mode='rgb_array'."
        try:
            pixels = np.asarray(self._env.render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"The env cannot draw: {error}") from error
        except NotImplementedError as error:
            raise UsageError(f"The env has no render(). {fix}") from error
        if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
            found = "None" if pixels.dtype == object else f"{pixels.dtype} values of shape {pixels.shape}"
            raise UsageError(f"The env's render() gave {found}. {fix}")
        return Image.fromarray(np.ascontiguousarray(pixels[:, :, :3]))

    def _captioned(self, view: Image.Image, left: str, right: str, colour: str) -> bytes:
        frame = Image.new("RGB", (view.width, view.height + CAPTION_HEIGHT), colour)
        frame.paste(view, (0, CAPTION_HEIGHT))
        pen = ImageDraw.Draw(frame)
        pen.text((10, CAPTION_HEIGHT / 2), left, "white", self._font, anchor="lm")
        pen.text((view.width - 10, CAPTION_HEIGHT / 2), right, "white", self._font, anchor="rm")
        return frame.tobytes()


def _drawing_env(build: Callable[..., gymnasium.Env]) -> gymnasium.Env:
    try:
        return build(render_mode="rgb_array")
    except UsageError as error:
        if "render_mode" not in str(error):
            raise
        raise UsageError(
            "The env cannot draw. Give its constructor a render_mode argument, list 'rgb_array' in "
            "metadata['render_modes'], and return an image from render()."
        ) from error


def _draws_with_mujoco(env: gymnasium.Env) -> bool:
    """Whether it needs OpenGL. The bundled tasks do not, even if they hold a MuJoCo env."""
    return not isinstance(env.unwrapped, DrawnEnv) and bool(mujoco_renderers(env))


def record(
    build: Callable[..., gymnasium.Env],
    play: Callable[[gymnasium.Env, OnStep], list[Outcome]],
    path: Path,
    fps: float | None = None,
) -> list[Outcome]:
    """Writes the episodes that `play` plays to the MP4 `path`, in an env that is built for the purpose."""
    with (
        off_screen() as gl_problem,
        contextlib.closing(_drawing_env(build)) as env,
        contextlib.ExitStack() as files,
    ):
        if gl_problem and _draws_with_mujoco(env):  # Drawing without an OpenGL context may crash the process.
            raise UsageError(gl_problem)
        try:
            return play(env, Camera(env, path, fps, files).on_step)
        except Exception as error:
            if gl_problem and "mujoco" in sys.modules and not isinstance(env.unwrapped, DrawnEnv):
                error.add_note(gl_problem)
            raise


def explain(error: Exception) -> str:
    """Describes a failure of `record` in a line or two."""
    cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return "\n".join([cause, *getattr(error, "__notes__", ())])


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
