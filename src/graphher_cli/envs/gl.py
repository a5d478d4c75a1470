"""Finding an OpenGL back end with which MuJoCo can draw off screen."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator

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
    """Tried in another process: a bad driver can crash, and PyOpenGL keeps the first platform that it loads."""
    try:
        command, variables = [sys.executable, "-P", "-c", TRIAL], os.environ | {VARIABLE: backend}
        return subprocess.run(command, env=variables, capture_output=True, timeout=120).returncode == 0
    except subprocess.TimeoutExpired:
        return False


@contextlib.contextmanager
def working_backend() -> Iterator[str | None]:
    """Sets MUJOCO_GL for a while, unless the user has. Gives None, or what to do if MuJoCo cannot draw.

    That is not an error yet, because many envs draw without OpenGL.
    """
    if chosen := os.environ.get(VARIABLE):
        yield None if works(chosen) else f"{VARIABLE}={chosen} does not work here. Unset it, or install it. {INSTALL}"
        return
    if sys.platform != "linux":  # the system's own OpenGL needs no display server
        yield None
        return
    # OSMesa is never picked, since it crashes beside CUDA builds of torch.
    candidates = ["egl", "glfw"] if os.environ.get("DISPLAY") else ["egl"]
    backend = next(filter(works, candidates), None)
    if backend is None:
        yield f"MuJoCo needs OpenGL to draw, and EGL does not work here. {INSTALL}"
        return
    os.environ[VARIABLE] = backend
    try:
        yield None
    finally:
        del os.environ[VARIABLE]
