"""Drawing off screen: an OpenGL back end that works for MuJoCo, a context for each env, and no display for pygame."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

from graphher_cli.errors import UsageError

VARIABLE = "MUJOCO_GL"
INSTALL = "On Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri libopengl0"
TRIAL = """
import mujoco
context = mujoco.GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
context.free()
"""


@functools.cache
def works(backend: str) -> bool:
    """Whether MuJoCo can draw with this back end.

    It is tried in another process, because a bad driver can crash and PyOpenGL keeps the first platform that it loads.
    """
    command = [sys.executable, "-P", "-c", TRIAL]
    variables = os.environ | {VARIABLE: backend}
    try:
        return subprocess.run(command, env=variables, capture_output=True, timeout=120).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def _backend() -> tuple[str | None, str | None]:
    """The back end to set, if any, and what to do if none works."""
    if chosen := os.environ.get(VARIABLE):
        return None, None if works(chosen) else f"{VARIABLE}={chosen} does not work here. Unset it for EGL. {INSTALL}"
    if sys.platform != "linux":  # There, the system's own OpenGL needs no display server.
        return None, None
    # OSMesa is never picked, since it crashes beside CUDA builds of torch.
    backend = next(filter(works, ["egl", "glfw"] if os.environ.get("DISPLAY") else ["egl"]), None)
    return backend, None if backend else f"MuJoCo needs OpenGL to draw, and EGL does not work here. {INSTALL}"


@contextlib.contextmanager
def off_screen() -> Iterator[str | None]:
    """Sets the environment variables for drawing off screen, except those that the user has set.

    It gives None, or the advice to show if MuJoCo cannot draw. That is no error yet: many envs draw without OpenGL.
    """
    backend, problem = _backend()
    # highway-env draws nothing under SDL's "dummy" video driver.
    wanted = {VARIABLE: backend, "SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy"}
    added = {name: value for name, value in wanted.items() if value and not os.environ.get(name)}
    os.environ.update(added)
    try:
        if backend == "egl" and (chosen := sys.modules.get("mujoco.gl_context")):
            # `mujoco.Renderer` would keep to the back end of the time when MuJoCo was imported.
            vars(chosen)["GLContext"] = importlib.import_module("mujoco.egl").GLContext
        yield problem
    finally:
        for name in added:
            os.environ.pop(name, None)


def mujoco_renderers(env: gymnasium.Env) -> list[Any]:
    """Gymnasium's MuJoCo renderers in an env, or in an env that it holds, as the mazes do."""
    parts = [env, *(value for value in vars(env.unwrapped).values() if isinstance(value, gymnasium.Env))]
    return [renderer for part in parts if (renderer := getattr(part.unwrapped, "mujoco_renderer", None))]


class OwnGLContext(gymnasium.Wrapper):
    """Selects the env's own OpenGL context before each call that may draw.

    Gymnasium draws in whichever context was made last. So once another env has drawn or closed, such as that of an
    evaluation or a video, a camera would silently show the wrong picture.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._renderers = mujoco_renderers(env)

    def _select(self) -> None:
        for renderer in self._renderers:
            if renderer.viewer is not None:  # It is made at the first drawing.
                renderer.viewer.make_context_current()

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode."""
        self._select()
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        """Steps the env."""
        self._select()
        return self.env.step(action)

    def render(self) -> Any:
        """Draws the env. The first drawing chooses a back end that works without a display."""
        self._select()
        if all(renderer.viewer is not None for renderer in self._renderers):
            return self.env.render()
        with off_screen() as problem:
            if problem:  # Drawing without an OpenGL context may crash the process.
                raise UsageError(problem)
            return self.env.render()

    def close(self) -> None:
        """Frees the env's OpenGL objects now. The garbage collector would free those of another env in their place."""
        for renderer in self._renderers:
            if renderer.viewer is not None:
                renderer.viewer.make_context_current()
                renderer.viewer.con.free()
        self._renderers = []
        self.env.close()
