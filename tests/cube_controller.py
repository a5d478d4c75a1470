"""A scripted controller that builds the tower of graphher/FetchStack-v0."""

import numpy as np

UP = np.array([0, 0, 1])


def tower_actions(look):
    """Yields the actions of one episode. `look()` gives the latest observation."""

    def go(target, fingers, within=0.004, carried=None):
        for _ in range(25):
            now = look()["observation"][:3] if carried is None else look()["achieved_goal"][carried]
            if np.linalg.norm(target - now) < within:
                return
            yield np.append(np.clip(16 * (target - now), -1, 1), fingers)

    def rise(height, fingers):
        yield from go(np.append(look()["observation"][:2], height), fingers, 0.02)

    for cube, goal in enumerate(look()["desired_goal"]):
        start, clear = look()["achieved_goal"][cube], max(goal[2] + 0.05, 0.5)
        yield from go(np.append(start[:2], clear), 1, 0.01)
        yield from go(start + 0.005 * UP, 0.2, 0.006)
        yield from [np.array([0, 0, 0, -1.0])] * 2
        yield from rise(clear, -1)
        yield from go(np.append(goal[:2], clear - 0.01), -1, 0.01, cube)
        yield from go(goal + 0.002 * UP, -1, 0.004, cube)
        yield from [np.array([0, 0, 0, 0.3])] * 2
        yield from rise(goal[2] + 0.1, 0.2)
    while True:
        yield np.array([0, 0, 0, 1.0])


def build_tower(env, seed):
    """Plays one episode, and returns its last info."""
    latest = [env.reset(seed=seed)[0]]
    for action in tower_actions(lambda: latest[0]):
        latest[0], _, _, truncated, info = env.step(action.astype(np.float32))
        if truncated:
            return info


class TowerBuilder:
    """The script as a controller for `write_dataset`."""

    def reset(self):
        self._actions = tower_actions(lambda: self._latest)

    def __call__(self, observation):
        self._latest = observation
        return next(self._actions).astype(np.float32)
