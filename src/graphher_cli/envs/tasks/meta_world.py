"""Meta-World's 50 tasks under one id, with the goal observable."""

from typing import Any

import gymnasium

from graphher_cli.envs.quirks import repaired
from graphher_cli.errors import UsageError, suggest

CAMERA = {"lookat": (0.0, 0.68, 0.12), "distance": 1.15, "azimuth": 135.0, "elevation": -28.0}


def make(task: str, render_mode: Any = None, **kwargs: Any) -> gymnasium.Env:
    """The v3 env of a task such as `pick-place`. Other arguments, such as `camera_name`, go to its constructor."""
    try:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import Meta-World ({error}). Install it with: pip install '.[metaworld]'") from error
    classes = {name.removesuffix("-v3"): cls for name, cls in ALL_V3_ENVIRONMENTS.items()}
    if (name := str(task).removesuffix("-v3")) not in classes:
        raise UsageError(f"Meta-World has no task '{task}'. {suggest(name, classes)}")
    env = classes[name](render_mode=render_mode, **kwargs)
    env._partially_observable, env._set_task_called = False, True
    env.mujoco_renderer.default_cam_config = CAMERA
    return repaired(env)
