"""Repairs of known packages' quirks. This is the only code that looks at an env's class."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec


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
    return SeededPanda(env) if "panda_gym.envs.core" in modules else env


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


class SeededPanda(gymnasium.Wrapper):
    """Makes an episode of panda-gym depend on its seed and its actions alone."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's own spec, so that a recorded dataset can be used without this package."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts an episode. Without a seed it follows from the last one, where panda-gym would take fresh entropy."""
        seed = int(self.np_random.integers(2**32)) if seed is None else seed
        self._forget_contacts()
        state = np.random.get_state()
        np.random.seed(seed % 2**32)  # PandaFlip draws its goal from the global generator.
        try:
            return self.env.reset(seed=seed, options=options)
        finally:
            np.random.set_state(state)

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
