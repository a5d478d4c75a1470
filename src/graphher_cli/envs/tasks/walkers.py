"""Several MuJoCo walkers behind one graph interface, for one policy to drive them all."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from graphher_cli.envs.tasks.common import BLUE, FAINT, INK, ORANGE, Canvas, DrawnEnv, per_node_action
from graphher_cli.errors import UsageError, suggest
from graphher_cli.scenes.body_layout import read_body


class WalkersEnv(DrawnEnv):
    """Each episode draws one of `bodies`, which keeps its own reward, termination and step limit.

    `reset(options={"body": name})` picks the body instead.
    """

    metadata = {**DrawnEnv.metadata, "render_fps": 50}  # noqa: RUF012

    def __init__(
        self,
        bodies: str | Sequence[str] = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5"),
        render_mode: str | None = None,
    ) -> None:
        super().__init__(render_mode)
        self.bodies = [bodies] if isinstance(bodies, str) else list(bodies)
        if not self.bodies:
            raise UsageError("bodies is empty. Name at least one, such as Hopper-v5.")
        try:
            self._envs: dict[str, Any] = {name: gym.make(name, disable_env_checker=True) for name in self.bodies}
        except gym.error.Error as error:
            raise UsageError(f"bodies must be ids of MuJoCo envs, such as Hopper-v5. {error}") from error
        self._layouts = {name: read_body(env) for name, env in self._envs.items()}
        root_widths = {name: len(layout.root_index) for name, layout in self._layouts.items()}
        if len(set(root_widths.values())) > 1:
            raise UsageError(f"bodies differ in the size of their root state: {root_widths}. Choose like ones.")
        self.max_nodes = max(len(layout.node_index) for layout in self._layouts.values())
        self.max_edges = max(len(layout.links) for layout in self._layouts.values())
        first = self.bodies[0]
        self.observation_space = spaces.Dict(
            {"graph": self._layouts[first].space, "root": spaces.Box(-np.inf, np.inf, (root_widths[first],))}
        )
        self.action_space = spaces.Sequence(spaces.Box(-1.0, 1.0, (1,)), stack=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Picks the episode's body and resets it."""
        super().reset(seed=seed)
        body = (options or {}).get("body", self.bodies[self.np_random.integers(len(self.bodies))])
        if body not in self._envs:
            raise UsageError(f"Unknown body '{body}'. {suggest(str(body), self._envs)}")
        self._body = body
        self._env = self._envs[body]
        self._layout = self._layouts[body]
        self._action_limit = self._env.action_space.high
        observation, info = self._env.reset(seed=int(self.np_random.integers(2**31)))
        self.show()
        return self._observe(observation), {**info, "body": body}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Applies a torque in [-1, 1] to each joint, scaled to the body's own limits."""
        torques = per_node_action(action, len(self._action_limit), 1)[:, 0] * self._action_limit
        observation, reward, terminated, truncated, info = self._env.step(torques)
        info["body"] = self._body
        self.show()
        return self._observe(observation), float(reward), bool(terminated), truncated, info

    def _observe(self, observation: np.ndarray) -> dict[str, Any]:
        return {"graph": self._layout.graph(observation), "root": self._layout.root(observation.astype(np.float32))}

    def draw(self) -> Canvas:
        """A side view that follows the body, with its graph's nodes on the joints."""
        import mujoco

        model, data = self._env.unwrapped.model, self._env.unwrapped.data
        side = [0, 2]
        x = float(data.xipos[1, 0])
        canvas = Canvas((x, 0.95), 1.2)
        canvas.line((x - 2, 0), (x + 2, 0), INK, 2)
        for mark in np.arange(np.floor(x) - 2, x + 2, 0.5):
            canvas.line((mark, 0), (mark - 0.08, -0.12), FAINT, 2)
        for geom in np.flatnonzero(model.geom_bodyid):
            radius, half_length = model.geom_size[geom, :2]
            if model.geom_type[geom] != int(mujoco.mjtGeom.mjGEOM_CAPSULE):
                half_length = 0
            axis = data.geom_xmat[geom].reshape(3, 3)[side, 2] * half_length
            ends = data.geom_xpos[geom, side] - axis, data.geom_xpos[geom, side] + axis
            canvas.line(*ends, BLUE, 2 * radius * canvas.pixels_per_unit)
            for end in ends:
                canvas.dot(end, radius * canvas.pixels_per_unit, BLUE)
        for joint in model.actuator_trnid[:, 0]:
            canvas.dot(data.xanchor[joint, side], 4, ORANGE)
        return canvas

    def close(self) -> None:
        """Closes the window and every body's env."""
        super().close()
        for env in self._envs.values():
            env.close()
