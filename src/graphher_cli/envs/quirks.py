"""Repairs of known packages' quirks. This is the only code that looks at an env's class."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from graphher_cli.envs.gl import off_screen
from graphher_cli.errors import UsageError


@contextlib.contextmanager
def construction(spec: EnvSpec | None) -> Iterator[dict[str, Any]]:
    """The block in which to build an env. It gives the arguments that the env's package needs by default."""
    if spec and spec.namespace == "gym_hil":
        with off_screen() as problem:  # Its constructor draws, whether or not pictures are observed.
            if problem:
                raise UsageError(problem)
            yield {"reset_delay_seconds": 0} if "env_id" in spec.kwargs else {}  # The pause is for a person.
    elif spec and spec.entry_point == "panda_gym.envs:PandaFlipEnv":
        from panda_gym.pybullet import PyBullet

        stock = PyBullet.create_box  # The wheel lacks the cube's texture.
        PyBullet.create_box = lambda *args, texture=None, **kwargs: stock(*args, **kwargs)
        try:
            yield {}
        finally:
            PyBullet.create_box = stock
    else:
        yield {}


def repaired(env: gymnasium.Env) -> gymnasium.Env:
    """The env with its package's quirks repaired. An env of any other package is returned as it is."""
    bare: Any = env.unwrapped
    modules = {cls.__module__ for cls in type(bare).__mro__}
    # Gymnasium-Robotics' mazes leave the XML that they were built from in the temporary folder.
    leftover = getattr(bare, "tmp_xml_file_path", None)
    if leftover and Path(leftover).is_relative_to(tempfile.gettempdir()):
        Path(leftover).unlink(missing_ok=True)
    # A subclass, or another version of the task, may observe other values.
    if type(bare).__module__.startswith("gymnasium_robotics.envs.fetch.") and env.spec and env.spec.version == 4:
        bare.generate_mujoco_observations = _fetch_observer(bare)
    if "metaworld.sawyer_xyz_env" in modules and "reset" not in vars(bare):
        _repair_meta_world(bare)
    if type(getattr(bare, "task", None)).__module__ == "panda_gym.envs.tasks.flip":
        bare.compute_reward = functools.partial(_flip_reward, bare.task.distance_threshold, bare.task.reward_type)
    seeding = {
        "panda_gym.envs.core": SeededPanda,
        "gym_hil.mujoco_gym_env": SeededHil,
        "ogbench.manipspace.envs.manipspace_env": SeededOgbench,
        "ogbench.locomaze.maze": SeededGlobals,
    }
    return next((wrapper(env) for module, wrapper in seeding.items() if module in modules), env)


def _flip_reward(threshold: float, kind: str, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
    """PandaFlip's reward. On a batch, the stock one compares every achieved goal with every desired one."""
    distance = 1 - np.sum(achieved_goal * desired_goal, axis=-1) ** 2
    return -np.float32(distance > threshold if kind == "sparse" else distance)


def _repair_meta_world(env: Any) -> None:
    """Gives each episode a new start and goal, which follow from its seed alone, and a true first observation.

    Meta-World ignores seeds and replays fixed starts. Its own wrappers fix one just before each reset, so a wrapper
    around them would come too early.
    """
    import mujoco

    stock_reset, stock_reset_model = env.reset, env.reset_model
    built = env.model.body_pos.copy(), env.model.site_pos.copy()

    def reset_model() -> Any:
        observation = stock_reset_model()
        env._freeze_rand_vec = True  # A reset places everything twice, and the second pass reads where the first did.
        return observation

    def reset(*, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        gymnasium.Env.reset(env, seed=seed)
        env.model.body_pos[:], env.model.site_pos[:] = built
        mujoco.mj_resetData(env.model, env.data)
        mujoco.mj_forward(env.model, env.data)
        env._freeze_rand_vec, env.seeded_rand_vec = False, True
        _, info = stock_reset(options=options)
        # Some tasks move a joint last, and their object would seem to jump at the first step.
        mujoco.mj_forward(env.model, env.data)
        env._prev_obs = env._get_curr_obs_combined_no_goal()
        return np.clip(env._get_obs(), env.sawyer_observation_space.low, env.sawyer_observation_space.high), info

    env.reset, env.reset_model = reset, reset_model
    # The constructor makes both spaces while the goal is still hidden, so they hold it at 0.
    if not env._partially_observable:
        vars(env).pop("sawyer_observation_space", None)
    env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)


class SeededGlobals(gymnasium.Wrapper):
    """Makes the resets of an env that draws from NumPy's global generator follow their seed."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's own spec, so that a recorded dataset can be used without this package."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts an episode. Without a seed it follows from the last one, where panda-gym would take fresh entropy."""
        seed = int(self.np_random.integers(2**32)) if seed is None else seed
        state = np.random.get_state()
        np.random.seed(seed % 2**32)
        try:
            return self.env.reset(seed=seed, options=options)
        finally:
            np.random.set_state(state)


class SeededHil(SeededGlobals):
    """gym-hil, with one picture for a video."""

    def render(self) -> Any:
        """The front camera's picture, without that of the wrist."""
        pictures: Any = self.env.render()
        return pictures[0]


class SeededOgbench(SeededGlobals):
    """OGBench's arm, whose reset takes two steps with unseeded actions to make the goal's observation."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        # The env makes its spaces anew at each use, so they would forget their seeds.
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode, and draws those actions from the global generator."""
        bare: Any = self.unwrapped
        step = bare.step
        bare.step = lambda action: step(np.random.uniform(-1, 1, len(action)))
        try:
            with warnings.catch_warnings(action="ignore"):  # Each new space warns of its precision.
                return super().reset(**kwargs)
        finally:
            del bare.step


class SeededPanda(SeededGlobals):
    """Makes an episode of panda-gym depend on its seed and its actions alone."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        # Bullet's order of contacts, and its groups of bodies that are solved together, depend on earlier episodes and
        # on memory addresses. The solver stops short of the exact result, so both would show in the motion.
        bare: Any = env.unwrapped
        bare.sim.physics_client.setPhysicsEngineParameter(deterministicOverlappingPairs=1, minimumSolverIslandSize=1024)

    def reset(self, **kwargs: Any) -> Any:
        """Starts an episode."""
        self._forget_contacts()
        return super().reset(**kwargs)

    def _forget_contacts(self) -> None:
        """Parts all bodies for a moment, since Bullet starts its solver from the contacts of the episode before."""
        bare: Any = self.unwrapped
        bullet = bare.sim.physics_client
        bodies = map(bullet.getBodyUniqueId, range(bullet.getNumBodies()))
        with_mass = [body for body in bodies if bullet.getDynamicsInfo(body, -1)[0] > 0]
        poses = {
            body: bullet.getBasePositionAndOrientation(body) for body in with_mass if not bullet.getNumJoints(body)
        }
        with bare.sim.no_rendering():
            bare.robot.reset()
            for body in poses:
                bullet.resetBasePositionAndOrientation(body, (5 + body, 5, 5), (0, 0, 0, 1))
            bullet.performCollisionDetection()
            for body, pose in poses.items():
                bullet.resetBasePositionAndOrientation(body, *pose)


def _fetch_observer(env: Any) -> Callable[[], tuple[np.ndarray, ...]]:
    """Fetch's `generate_mujoco_observations`, bit for bit.

    The stock method looks up all 15 joints by name at each step, though it observes only the two fingers.
    """
    import mujoco
    from gymnasium_robotics.utils.rotations import mat2euler

    fingers = [env.model.joint(f"robot0:{side}_gripper_finger_joint") for side in "rl"]
    positions, velocities = np.array([(joint.qposadr[0], joint.dofadr[0]) for joint in fingers]).T
    gripper = env.model.site("robot0:grip").id
    block = env.model.site("object0").id if env.has_object else None

    def motion(site: int) -> list[np.ndarray]:
        jacobians = np.zeros((2, 3, env.model.nv))
        mujoco.mj_jacSite(env.model, env.data, *jacobians, site)
        return [jacobian @ env.data.qvel * env.dt for jacobian in jacobians]

    def observe() -> tuple[np.ndarray, ...]:
        data = env.data
        grip, grip_velocity = data.site_xpos[gripper], motion(gripper)[0]
        place = offset = angles = velocity = spin = np.zeros(0)
        if block is not None:
            place, angles = data.site_xpos[block], mat2euler(data.site_xmat[block].reshape(3, 3))
            velocity, spin = motion(block)
            offset, velocity = place - grip, velocity - grip_velocity
        opening, opening_velocity = data.qpos[positions], data.qvel[velocities] * env.dt
        return grip, place, offset, opening, angles, velocity, spin, grip_velocity, opening_velocity

    return observe
