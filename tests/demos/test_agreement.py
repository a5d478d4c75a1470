"""A dataset that disagrees with the env's own steps is refused by column, and an honest one never is."""

import json

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from tiny_runs import tiny, train
from toy_datasets import read, rewrite

from graphher_cli.demos import write_dataset
from graphher_cli.demos.fitting import steps_to_fit
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError


class Crane(gymnasium.Env):
    """Observes a hook, its last move and a crate. The hook carries the crate once it has come very near."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, noise=0.0, seeded_noise=True, reach=1.0):
        self.noise, self.reach, self.steps = noise, reach, 0
        self.own_rng = None if seeded_noise else np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hook, self.crate = self.np_random.uniform(-self.reach, self.reach, (2, 2))
        return np.concatenate([self.hook, [0, 0], self.crate], dtype=np.float32), {}

    def step(self, action):
        self.steps += 1
        move = 0.3 * (action + (self.own_rng or self.np_random).normal(0, self.noise, 2))
        if np.linalg.norm(self.hook - self.crate) < 0.05:
            self.crate = self.crate + move
        self.hook = self.hook + move
        observation = np.concatenate([self.hook, move, self.crate], dtype=np.float32)
        return observation, -float(np.linalg.norm(self.crate) > 0.1), False, False, {}


gymnasium.register("Crane-v0", Crane, max_episode_steps=20)


def fetch_crate(observation):
    hook, _, crate = observation.reshape(3, 2)
    way = -crate if np.linalg.norm(hook - crate) < 0.05 else crate - hook
    return (way / 0.3).clip(-1, 1)


def crane(**kwargs):
    return gymnasium.make("Crane-v0", disable_env_checker=True, **kwargs)


def swapped(values, first=0, second=1):
    values[..., [first, second]] = values[..., [second, first]]
    return values


FAULTS = {
    "millimetres": ("observations", lambda values: 1000 * values, r"'observations'\[[02]\]"),
    "one column in inches": ("observations", lambda values: values * [1, 39.4, 1, 1, 1, 1], r"'observations'\[1\]"),
    "swapped": ("observations", lambda values: swapped(values, 2, 3), r"'observations'\[2\].*'observations'\[3\]"),
    "mirrored": ("observations", lambda values: values * [-1, 1, -1, 1, -1, 1], r"'observations'\[[02]\]"),
    "action scale": ("actions", lambda values: values / 3, r"'observations'\[[02]\].* in the actions"),
    "action order": ("actions", swapped, r"'observations'\[[02]\].* in the actions"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("noise", "seeds"), [(0, True), (0, False), (0.05, False)])
def test_other_units_signs_and_orders_are_refused_by_column(fault, noise, seeds):
    key, spoil, column = FAULTS[fault]
    write_dataset("set", env := crane(noise=noise, seeded_noise=False), fetch_crate, episodes=12)
    rewrite("set", key, spoil, seeds)
    with pytest.raises(UsageError, match=f"disagrees with the env's own steps: .*{column}"):
        read("set", env)
    assert env.unwrapped.steps <= 12 * 20 + steps_to_fit("set", env)


def test_seeds_show_even_a_column_that_the_first_steps_leave_at_rest():
    write_dataset("set", env := crane(), lambda _: np.ones(2), episodes=6)
    rewrite("set", "observations", lambda values: values * [1, 1, 1, 1, 1, -1])
    with pytest.raises(UsageError, match=r"steps: 'observations'\[5\] is -1 times the env's\. "):
        read("set", env)


@pytest.mark.parametrize("episodes", [1, 12])
@pytest.mark.parametrize("seeds", [True, False])
@pytest.mark.parametrize(
    ("kwargs", "recorded"),
    [
        ({}, {}),
        ({"noise": 0.1}, {}),
        ({"noise": 0.1, "seeded_noise": False}, {}),
        ({}, {"reach": 0.3}),  # The expert carries the crate from its second or third step on.
        ({}, {"reach": 3}),
    ],
)
def test_honest_datasets_are_taken(kwargs, recorded, seeds, episodes):
    write_dataset("set", crane(**kwargs | recorded), fetch_crate, episodes)
    rewrite("set", "actions", lambda values: values, seeds)
    assert len(read("set", crane(**kwargs))) == episodes


def swing_up(observation):
    cos, _, speed = observation
    return np.clip([-(speed**2 / 2 + 15 * (cos - 1)) * np.sign(speed)], -2, 2)


def to_goal(observation):
    return np.clip(5 * (observation["desired_goal"] - observation["achieved_goal"]), -1, 1)


@pytest.mark.parametrize("seeds", [True, False])
@pytest.mark.parametrize(
    ("env_id", "controller", "key", "spoil"),
    [
        ("Pendulum-v1", swing_up, "actions", lambda values: values / 2),
        ("CartPole-v1", lambda seen: int(seen[2] + seen[3] > 0), "actions", lambda values: 1 - values),
        ("graphher/SpringNetwork-v0", to_goal, "actions/rows", swapped),
        ("FetchReach-v4", lambda seen: np.append(to_goal(seen), 0), "observations/observation", swapped),
    ],
)
def test_other_envs(env_id, controller, key, spoil, seeds):
    write_dataset("set", env := make_env(env_id, max_episode_steps=12), controller, episodes=8)
    rewrite("set", key, lambda values: values, seeds)
    assert len(read("set", env)) == 8
    rewrite("set", key, spoil)
    with pytest.raises(UsageError, match="disagrees"):
        read("set", env)


def test_a_run_is_refused_before_it_writes(capsys, tmp_path):
    write_dataset("set", crane(), fetch_crate, episodes=4)
    rewrite("set", "observations", lambda values: 1000 * values)
    assert train("run", tiny("Point", "replay", "ddpg", "env.id=Crane-v0", "demos.source=set")) == 2
    assert "'observations'[0] is 1000 times the env's" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


class Camera(gymnasium.Env):
    """Shows a marker that walks along a line, as a grid of codes, a drawing or a photograph."""

    observation_space = spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, kind, reuses=False):
        self.kind, self.reuses, self.frame = kind, reuses, np.zeros((48, 48, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.integers(12, 28))
        return self.observe(), {}

    def step(self, action):
        self.at += 4 * int(action) - 2
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        frame = self.frame if self.reuses else self.frame.copy()
        frame[:] = 0
        if self.kind == "photograph":
            frame[:] = np.indices((48, 48, 3)).sum(0) * 2 + self.np_random.integers(20, size=frame.shape)
        if self.kind == "codes":
            frame[:4], frame[20, self.at] = 255, (3, 1, 2)  # The bright wall survives JPEG, and the marker does not.
        else:
            frame[16:26, self.at : self.at + 10] = 250, 200, 40
        return frame


def collected(env, monkeypatch, tmp_path, **options):
    """The folder of a dataset that Minari's own collector has made."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(env, **options)
    for seed in range(3):
        collector.reset(seed=seed)
        for step in range(5):
            collector.step((seed + step) % 2)
    with pytest.warns(UserWarning):  # It asks for an author, a description and more.
        collector.create_dataset("toy-v0")
    return tmp_path / "toy-v0"


def test_jpeg_is_refused_where_it_spoils_the_frames(monkeypatch, tmp_path):
    with pytest.raises(UsageError, match="stored as JPEG"):
        read(str(collected(env := Camera("codes"), monkeypatch, tmp_path)), env)


@pytest.mark.parametrize("kind", ["photograph", "drawing"])
def test_jpeg_is_taken_where_it_does_little_harm(kind, monkeypatch, tmp_path):
    assert len(read(str(collected(env := Camera(kind), monkeypatch, tmp_path)), env)) == 3


def test_raw_pictures_open_without_the_key_that_says_so(monkeypatch, tmp_path):
    path = collected(env := Camera("codes"), monkeypatch, tmp_path, jpeg_encoding=False) / "data" / "metadata.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "jpeg" not in key})
    )
    np.testing.assert_array_equal(read("toy-v0", env)[0].observations["observation"][0], env.reset(seed=0)[0])


def test_a_reused_array_spoils_the_collectors_dataset_but_not_ours(monkeypatch, tmp_path):
    folder = collected(env := Camera("codes", reuses=True), monkeypatch, tmp_path, jpeg_encoding=False)
    with pytest.raises(UsageError, match="never changes within an episode"):
        read(str(folder), env)
    write_dataset("ours-v0", gymnasium.wrappers.TimeLimit(env, 3), lambda _: 1, episodes=1)
    frames = read("ours-v0", env)[0].observations["observation"]
    assert np.diff(frames[:, 20, :, 0].argmax(1)).tolist() == [2, 2, 2]
