"""Each symmetry that the Fetch presets declare, beside the simulator. With -s it prints the errors in mm.

A twin env gets the mirrored actions. Before each step its object is set to the physical mirror image of the
first env's, as seen from the gripper. The arm is no mirror image of itself, so the match is only rough.
"""

from importlib.resources import files

import mujoco
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

from graphher_cli.envs.factory import make_env
from graphher_cli.pipelines import build_pipeline
from graphher_cli.scenes.derived import derived_config
from graphher_cli.scenes.scene import Scene

SCENE = Scene.checked(yaml.safe_load((files("graphher_cli.conf") / "env/fetch_push.yaml").read_text())["scene"])
DECLARED = derived_config(SCENE, graph=False)["pipeline"]
AXES = {"mirror_x": 0, "mirror_y": 1}
OBJECT_SPIN = [11, 12, 13, 17, 18, 19]


class Twins:
    def __init__(self, env_id, name):
        self.env, self.twin = (make_env(env_id).unwrapped for _ in range(2))
        learner = build_pipeline(DECLARED["learner"], "learner")
        learner.output_space(spaces.Dict(self.env.observation_space.spaces | {"action": self.env.action_space}))
        self.mirror, self.flip = learner[name], np.where(np.arange(3) == AXES[name], -1, 1)

    def reflect(self, key, value):
        return self.mirror.reflect(key, torch.tensor(value)[None])[0].numpy()

    def reset(self, seed):
        for env in (self.twin, self.env):
            observation = env.reset(seed=seed)[0]["observation"]
            for _ in range(6):  # on to the mirror's plane: FetchPush starts 2 cm from it
                action = np.append(20 * (self.flip < 0) * (self.mirror.centre - observation[:3]), 0)
                observation = env.step(action)[0]["observation"]
        return observation

    def near_an_edge(self):
        """The table is not centred on the mirror in x, so an object can leave it in one env only."""
        table = self.env.model.body("table0")
        room = self.env.model.geom_size[table.geomadr[0], :2] - 0.025
        objects = np.array([env.data.joint("object0:joint").qpos[:2] for env in (self.env, self.twin)])
        return (np.abs(objects - table.pos[:2]) > room).any()

    def step(self, action):
        """The next observation, its declared mirror image, and the twin's next observation."""
        here, there = (env._get_obs()["observation"] for env in (self.env, self.twin))
        source, target = (env.data.joint("object0:joint") for env in (self.env, self.twin))
        position = np.where(np.arange(3) < 2, there[:3] + self.flip * here[6:9], source.qpos[:3])
        target.qpos = source.qpos * [0, 0, 0, 1, *-self.flip] + [*position, 0, 0, 0, 0]
        target.qvel = source.qvel * [*self.flip, *-self.flip]
        for env in (self.env, self.twin):
            mujoco.mj_forward(env.model, env.data)
        following, mirrored = self.env.step(action)[0], self.twin.step(self.reflect("action", action))[0]
        expected = self.reflect("observation", following["observation"])
        for key in ("achieved_goal", "desired_goal"):  # goals are positions of the object
            assert np.allclose(self.reflect(key, following["achieved_goal"]), expected[3:6])
        return following["observation"], expected, mirrored["observation"]


def test_every_declared_symmetry_is_checked():
    assert set(DECLARED["learner"]) == set(AXES)


@pytest.mark.parametrize("name", AXES)
@pytest.mark.slow
def test_a_tumbling_object_is_mirrored_exactly(name):
    twins, rng = Twins("FetchPush-v4", name), np.random.default_rng(0)
    for seed in range(5):
        twins.reset(seed)
        joint, turn = twins.env.data.joint("object0:joint"), rng.normal(size=4)
        joint.qpos[2:], joint.qvel = [2.0, *turn / np.linalg.norm(turn)], rng.normal(size=6) * [1, 1, 1, 20, 20, 20]
        mujoco.mj_forward(twins.env.model, twins.env.data)
        _, expected, found = twins.step(np.zeros(4))
        assert np.abs(expected[OBJECT_SPIN]).min() > 1e-4
        assert np.allclose(found[OBJECT_SPIN], expected[OBJECT_SPIN], atol=1e-5)
        assert np.allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("env_id", "name"),
    [*[(f"Fetch{task}-v4", name) for task in ("Push", "PickAndPlace") for name in AXES], ("FetchSlide-v4", "mirror_y")],
)
@pytest.mark.slow
def test_mirrored_states_and_actions_give_nearly_the_mirrored_next_observation(env_id, name):
    twins, rng, rows = Twins(env_id, name), np.random.default_rng(0), []
    for seed in range(10):
        observation = twins.reset(seed)
        for step in range(20):  # noisily at the object, and into it
            action = np.append(10 * observation[6:9], 1 if step < 10 else -1) + rng.normal(0, 0.3, 4)
            before = observation
            observation, expected, found = twins.step(action.clip(-1, 1))
            if twins.near_an_edge():
                break
            rows.append((expected, found, np.linalg.norm(observation[3:5] - before[3:5]) > 1e-3))
    expected, found, touched = map(np.array, zip(*rows, strict=True))
    errors = {
        "gripper's motion": np.linalg.norm((found - expected)[:, 20:23], axis=1),
        "gripper's position": np.linalg.norm((found - expected)[:, :3], axis=1),
        "offset to a moving object": np.linalg.norm((found - expected)[touched, 6:9], axis=1),
    }
    print(env_id, name, {key: (1000 * np.quantile(e, [0.5, 0.95, 1])).round(2).tolist() for key, e in errors.items()})
    assert touched.sum() > 30
    assert np.quantile(errors["offset to a moving object"], 0.95) < 0.01
    assert np.quantile(errors["gripper's position"], 0.95) < 0.03
    for index in (0, 1, 3, 4, 6, 7, 13, 14, 15, 19, 20, 21):  # a wrong sign would give -1
        assert np.corrcoef(expected[:, index], found[:, index])[0, 1] > 0.7, index
    if "Pick" in env_id:
        assert np.corrcoef(*(rows[:, 9] - rows[:, 10] for rows in (expected, found)))[0, 1] > 0.7
