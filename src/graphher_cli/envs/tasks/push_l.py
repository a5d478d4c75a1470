"""gym-pusht's task with an L in the place of the T. Its arms differ in length, so no mirror maps it onto itself."""

from typing import Any

import pymunk
from gym_pusht.envs import PushTEnv

ARMS = ([(0, 0), (90, 0), (90, 30), (0, 30)], [(0, 30), (30, 30), (30, 130), (0, 130)])  # corners, in pixels


class PushLEnv(PushTEnv):
    """The observation, the actions and the flag are gym-pusht's: the block must cover 95% of its outline."""

    @staticmethod
    def add_tee(space: pymunk.Space, position: tuple[float, float], angle: float, **_: Any) -> Any:
        """Adds the block, whose origin is its outer corner. Its mass is spread evenly."""
        body = pymunk.Body()
        shapes = [pymunk.Poly(body, corners) for corners in ARMS]
        for shape in shapes:
            shape.density = 1 / sum(arm.area for arm in shapes)
        space.add(body, *shapes)
        body.angle, body.position = angle, position
        return body, shapes
