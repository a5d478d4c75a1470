"""Gymnasium-Robotics' Fetch arm with up to eight cubes, to rearrange on the table or to stack."""

import colorsys
import itertools
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium_robotics.envs.fetch import MujocoFetchEnv
from gymnasium_robotics.utils import rotations

from graphher_cli.envs.tasks.common import node_range
from graphher_cli.errors import UsageError
from graphher_cli.scenes.graph_layout import complete_links

MAX_CUBES = 8
CUBE = 0.05  # the length of an edge
REST_HEIGHT = 0.425  # of the centre of a cube on the table
SPREAD = 0.15  # how far starts and goals lie from the gripper's start, in x and in y
SPACING = 0.075
STEPS_PER_CUBE = 50
BASE = {"robot0:slide0": 0.405, "robot0:slide1": 0.48, "robot0:slide2": 0.0}  # where the stock tasks put the robot
SYMMETRIES = np.array([rotations.euler2mat(angles) for angles in rotations.get_parallel_rotations()]).round()
CAMERA = {"distance": 1.3, "azimuth": 150.0, "elevation": -20.0, "lookat": np.array([1.3, 0.75, 0.52])}


class FetchCubesEnv(MujocoFetchEnv, EzPickle):
    """Bring every cube to its goal. Each cube that is off its goal costs 1 a step.

    `observation` is the gripper's position and velocity, and then the fingers'. `objects` is a complete graph with a
    node for each cube: its position, Euler angles, velocity and angular velocity. An edge holds the offset between
    two cubes. Velocities are per step, as in the stock tasks. A `spread` below the task's own crowds the cubes.
    """

    model: Any
    data: Any

    def __init__(
        self, n_objects: int | Sequence[int] = 3, tower: bool = False, spread: float = SPREAD, **drawing: Any
    ) -> None:
        EzPickle.__init__(self, n_objects, tower, spread, **drawing)
        self.min_nodes, self.max_nodes = node_range(n_objects, MAX_CUBES, "n_objects", least=1)
        self.max_edges = max(self.max_nodes * (self.max_nodes - 1), 1)
        self.tower, self.spread, self.count, self._steps = tower, spread, self.max_nodes, 0
        least = round(SPACING * (self.max_nodes + tower) ** 0.5 / 2, 3)  # Below it, the places are hard to draw.
        if not least <= spread <= SPREAD:
            raise UsageError(f"spread must be from {least} to {SPREAD} for {self.max_nodes} cubes, not {spread}.")
        MujocoFetchEnv.__init__(
            self, model_path=f"fetch/{'pick_and_place' if tower else 'push'}.xml", initial_qpos=BASE, n_substeps=20,
            has_object=False, block_gripper=not tower, gripper_extra_height=0.2, target_in_the_air=False,
            target_offset=0.0, obj_range=SPREAD, target_range=SPREAD, distance_threshold=0.03 if tower else 0.05,
            reward_type="sparse", default_camera_config=CAMERA, **drawing,
        )  # fmt: skip
        self.observation_space = spaces.Dict(
            observation=_vectors(10),
            objects=spaces.Graph(_vectors(12), _vectors(3)),
            achieved_goal=spaces.Sequence(_vectors(3), stack=True),
            desired_goal=spaces.Sequence(_vectors(3), stack=True),
        )

    def _initialize_simulation(self) -> None:
        """Builds the stock model with its one cube repeated, and a marker for each goal."""
        spec = mujoco.MjSpec.from_file(self.fullpath)
        if hasattr(spec, "delete"):  # MuJoCo 3.3.0 lacks it.
            spec.delete(spec.body("object0"))
            spec.delete(spec.site("target0"))
        else:
            spec.detach_body(spec.body("object0"))
            spec.site("target0").delete()
        for index in range(self.max_nodes):
            colour, shape = colorsys.hsv_to_rgb(index * 0.38 % 1, 0.75, 0.95), mujoco.mjtGeom.mjGEOM_BOX
            cube = spec.worldbody.add_body(name=f"cube{index}", pos=[index, -5, CUBE / 2])
            joint = cube.add_joint(type=mujoco.mjtJoint.mjJNT_FREE)
            joint.damping = [0.01, 0, 0] if np.ndim(joint.damping) else 0.01  # Later versions take a polynomial.
            cube.add_geom(name=f"cube{index}", type=shape, size=[CUBE / 2] * 3, mass=2, rgba=[*colour, 1])
            spec.worldbody.add_site(name=f"goal{index}", pos=[index, -5, 0], size=[0.012] * 3, rgba=[*colour, 0.6])
        self.model = spec.compile()
        self.model.vis.global_.offwidth, self.model.vis.global_.offheight = self.width, self.height
        self.data = mujoco.MjData(self.model)
        self._model_names = self._utils.MujocoModelNames(self.model)
        self._env_setup(self.initial_qpos)  # type: ignore[has-type]
        self.initial_time, self.initial_qvel = self.data.time, self.data.qvel.copy()
        self.initial_qpos = self.data.qpos.copy()
        self._fingers = [self.model.joint(f"robot0:{side}_gripper_finger_joint").qposadr[0] for side in "rl"]
        # The cubes' free joints come last, so these are views with a row for each cube.
        self._poses = self.data.qpos[-7 * self.max_nodes :].reshape(-1, 7)
        self._velocities = self.data.qvel[-6 * self.max_nodes :].reshape(-1, 6)

    def _reset_sim(self) -> bool:
        super()._reset_sim()
        self.count, self._steps = int(self.np_random.integers(self.min_nodes, self.max_nodes + 1)), 0
        self._places = self._scatter(self.count + self.tower)  # The last one is the tower's foot.
        self._poses[: self.count, :3], self._velocities[:] = self._places[: self.count], 0
        for index in range(self.max_nodes):  # A spare cube touches nothing, so it falls away at no cost.
            geom = self.model.geom(f"cube{index}")
            geom.contype = geom.conaffinity = geom.rgba[3] = int(index < self.count)
        mujoco.mj_forward(self.model, self.data)
        return True

    def _scatter(self, count: int) -> np.ndarray:
        """(count, 3) places on the table that are `SPACING` or more apart."""
        places = np.zeros((0, 2))
        for tries in itertools.count(1):
            place = self.initial_gripper_xpos[:2] + self.np_random.uniform(-self.spread, self.spread, 2)
            if (np.linalg.norm(places - place, axis=1) >= SPACING).all():
                places = np.vstack([places, place])
            if len(places) == count:
                break
            if tries % 1000 == 0:  # The earlier places may have left no room.
                places = places[:0]
        return np.column_stack([places, np.full(count, REST_HEIGHT)])

    def _sample_goal(self) -> np.ndarray:
        if self.tower:
            return self._places[-1] + np.arange(self.count)[:, None] * [0, 0, CUBE]
        return self._scatter(self.count)

    def _get_obs(self) -> dict[str, Any]:
        velocity = self._utils.get_site_xvelp(self.model, self.data, "robot0:grip") * self.dt
        fingers = self.data.qpos[self._fingers], self.data.qvel[self._fingers] * self.dt
        positions, quaternions = np.split(self._poses[: self.count].copy(), [3], axis=1)
        nodes = np.hstack([positions, _angles(quaternions), self._velocities[: self.count] * self.dt])
        links = complete_links(self.count)
        edges = (positions[links[:, 0]] - positions[links[:, 1]], links) if len(links) else (None, None)
        return {
            "observation": np.concatenate([self.data.site("robot0:grip").xpos, velocity, *fingers]),
            "objects": spaces.GraphInstance(nodes, *edges),
            "achieved_goal": positions,
            "desired_goal": self.goal.copy(),
        }

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Minus the number of cubes that are off their goals, for goals of shape (..., cubes, 3)."""
        distances = np.linalg.norm(np.subtract(achieved_goal, desired_goal), axis=-1)
        return 0.0 - (distances > self.distance_threshold).sum(-1)

    def _is_success(self, achieved_goal: np.ndarray, desired_goal: np.ndarray) -> bool:
        return bool(self.compute_reward(achieved_goal, desired_goal, None) == 0)

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Fetch's step. The time limit depends on the number of cubes, so the env applies it itself."""
        observation, reward, terminated, _, info = super().step(action)
        self._steps += 1
        info["placed_share"] = 1 + float(reward) / self.count
        return observation, float(reward), terminated, self._steps >= STEPS_PER_CUBE * self.count, info

    def _render_callback(self) -> None:
        """Moves the goals' markers in the drawn state only, so that drawing cannot change an episode."""
        for index in range(self.max_nodes):
            self.data.site(f"goal{index}").xpos = self.goal[index] if index < len(self.goal) else [0, 0, -1]


def _angles(quaternions: np.ndarray) -> np.ndarray:
    """The smallest Euler angles that give each cube's pose, so that one that has rolled over looks upright."""
    turned = rotations.quat2mat(quaternions)[:, None] @ SYMMETRIES  # (cubes, 24, 3, 3)
    least_turned = turned.trace(axis1=2, axis2=3).argmax(1)
    return rotations.mat2euler(turned[np.arange(len(turned)), least_turned])


def _vectors(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float64)
