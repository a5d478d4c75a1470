"""The buffers beside plain lists of episodes. Every state and goal carries its episode and step as a tag."""

import pickle
from collections import Counter
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from graphher_cli.buffers import EpisodeReplayBuffer, HindsightReplayBuffer
from graphher_cli.spaces.graphs import NodeRows, Rows, graph_spaces, split
from graphher_cli.spaces.keys import COUNTS, LINKS, NODES

GAMMA, LIMIT, DESIRED = 0.9, 4, -1
STRATEGIES = ["future", "final", "episode", "random", "actual", {"future": 2, "actual": 1, "final": 1}]


@pytest.fixture(autouse=True)
def short_inspection(monkeypatch):
    """These tests are about storage and sampling, and inspecting every episode would take most of their time."""
    monkeypatch.setattr("graphher_cli.goals.contract.INSPECTED_STEPS", 10)


class Rules(gym.Env):
    """A goal's rows are (episode, step, cell), and only the cells count."""

    observation_space = spaces.Dict()

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved[..., 2] != desired[..., 2])


def reward(achieved, goal):
    return -float((achieved[:, 2] != goal[:, 2]).sum())


@dataclass
class Episode:
    number: int
    cells: list  # for each state, a cell for each node
    wanted: np.ndarray
    terminated: bool = False
    crashed: bool = False
    actions: list = field(default_factory=list)

    def __len__(self):
        return len(self.actions)

    def achieved(self, step):
        return np.array([[self.number, step, cell] for cell in self.cells[step]], np.float32)

    def desired(self, step):
        return np.array([[self.number, DESIRED, cell] for cell in self.wanted[: len(self.cells[step])]], np.float32)


class World:
    """Plays random episodes into a buffer, and keeps the ones that the buffer should hold."""

    def __init__(self, seed, graph=False, ends=False, her=True, capacity=None, **options):
        self.rng, self.graph, self.ends = np.random.default_rng(seed), graph, ends
        self.capacity = capacity or int(self.rng.integers(9, 80))
        goal = NodeRows.of(LIMIT, (3,)) if graph else spaces.Box(-np.inf, np.inf, (3,))
        leaves = graph_spaces(LIMIT, LIMIT, 3) if graph else {"observation": goal}
        self.space = spaces.Dict(leaves | {"achieved_goal": goal, "desired_goal": goal})
        action = NodeRows(-1, 1, (LIMIT, 1)) if graph else spaces.Box(-1, 1, (1,))
        n_envs = int(self.rng.integers(1, 5))
        np.random.seed(seed)
        kind, options = (HindsightReplayBuffer, options | {"env": Rules()}) if her else (EpisodeReplayBuffer, options)
        self.buffer = kind(self.capacity, self.space, action, device="cpu", n_envs=n_envs, gamma=GAMMA, **options)
        self.held, self.all, self.her = [], {}, her
        self.worst, self.longest, self.shortest_crash = 0.0, 0, np.inf
        self.open = [self.begin() for _ in range(n_envs)]

    def begin(self):
        cells = self.rng.integers(3, size=self.rng.integers(1, LIMIT + 1) if self.graph else 1)
        episode = self.all[len(self.all)] = Episode(len(self.all), [cells], self.rng.integers(3, size=LIMIT))
        return episode

    def observations(self, back):
        padded = {key: np.full((len(self.open), *leaf.shape), 77, leaf.dtype) for key, leaf in self.space.items()}
        for env, episode in enumerate(self.open):
            for key, value in self.state(episode, len(episode) - back).items():
                padded[key][env, : len(value) if isinstance(self.space[key], Rows) else None] = value
        return padded

    def state(self, episode, step):
        achieved = episode.achieved(step)
        goals = {"achieved_goal": achieved, "desired_goal": episode.desired(step)}
        if not self.graph:
            return goals | {"observation": achieved}
        n = len(achieved)
        links = np.array([[node, (node + step) % n] for node in range(n - 1)]).reshape(-1, 2)
        return goals | {NODES: achieved, LINKS: links, COUNTS: np.array([[n, n - 1]])}

    def keep(self, episode):
        self.held.append(episode)
        rewards = [reward(episode.achieved(step + 1), episode.desired(step + 1)) for step in range(len(episode))]
        self.worst, self.longest = min(self.worst, *rewards), max(self.longest, len(episode))
        self.shortest_crash = min(self.shortest_crash, len(episode) if episode.crashed else np.inf)
        while sum(map(len, self.held)) > self.capacity:
            self.held.pop(0)

    def play(self, steps):
        rng = self.rng
        for _ in range(steps):
            rewards, dones, infos, abandoned = [], [], [], {}
            for env, episode in enumerate(self.open):
                if len(episode) and rng.random() < 0.03:  # a reset that the buffer is not told of
                    abandoned[env], episode = episode, self.begin()
                    self.open[env] = episode
                size = rng.integers(1, LIMIT + 1) if self.graph and rng.random() < 0.15 else len(episode.cells[-1])
                # The first episodes show the buffer whether a success ends one.
                episode.cells.append(rng.integers(3, size=size) if self.held else episode.wanted[:size])
                episode.actions.append(rng.uniform(-1, 1, (LIMIT, 1)).astype(np.float32))
                rewards.append(reward(episode.achieved(len(episode)), episode.desired(len(episode))))
                episode.crashed = rewards[-1] < 0 and rng.random() < 0.08
                episode.terminated = episode.crashed or (self.ends and rewards[-1] == 0)
                dones.append(episode.terminated or len(episode) == 9 or rng.random() < 0.1)
                infos.append({"TimeLimit.truncated": dones[-1] and not episode.terminated})
            actions = np.array([episode.actions[-1] if self.graph else episode.actions[-1][0] for episode in self.open])
            self.buffer.add(self.observations(1), self.observations(0), actions, np.array(rewards), dones, infos)
            for env, done in enumerate(dones):
                if env in abandoned:
                    self.keep(abandoned[env])
                if done:
                    self.keep(self.open[env])
                    self.open[env] = self.begin()

    def expected(self, episode, step, goal):
        """The return, whether it ends, and its number of steps. No `goal` means the real one."""
        total, steps, done = 0.0, 0, False
        while steps < self.buffer.n_steps and step + steps < len(episode) and not done:
            reached = step + steps + 1
            gain = reward(episode.achieved(reached), episode.desired(reached) if goal is None else goal)
            crashed = reached == len(episode) and episode.crashed and not (self.ends and gain == 0)
            done = crashed or (self.ends and gain == 0)
            if crashed and self.her and self.shortest_crash < self.longest:
                gain = self.worst / (1 - GAMMA)
            total, steps = total + GAMMA**steps * gain, steps + 1
        return total, done, steps

    def checked_rows(self, count):
        """Checks a sample, and gives each row's episode and step, and those of its new goal or None."""
        sample, rows = self.buffer.sample(count), []
        assert self.buffer.size() == sum(map(len, self.held))
        states, successors = (split(self.space, batch, 1) for batch in (sample.observations, sample.next_observations))
        actions = sample.actions.split([len(state["achieved_goal"]) for state in states])
        for row, (state, successor, action) in enumerate(zip(states, successors, actions, strict=True)):
            number, step = state["achieved_goal"][0, :2].int().tolist()
            episode, source = self.all[number], tuple(state["desired_goal"][0, :2].int().tolist())
            assert any(episode is held for held in self.held)
            goal = None if source == (number, DESIRED) else state["desired_goal"].numpy()
            if goal is not None and source[1] != DESIRED:
                assert np.array_equal(goal, self.all[source[0]].achieved(source[1]))
            elif goal is not None:
                assert np.array_equal(goal[:, 2], self.all[source[0]].wanted[: len(goal)])
            total, done, steps = self.expected(episode, step, goal)
            assert abs(sample.rewards[row].item() - total) < 1e-5 and sample.dones[row].item() == done
            assert self.buffer.n_steps == 1 or abs(sample.discounts[row].item() - GAMMA**steps) < 1e-6
            assert np.array_equal(action, episode.actions[step][: len(action)])
            for found, at in ((state, step), (successor, step + steps)):
                wanted = self.state(episode, at) | ({} if goal is None else {"desired_goal": goal})
                assert all(np.array_equal(found[key].numpy(), values) for key, values in wanted.items())
            rows.append((episode, step, None if goal is None else source))
        return rows


def allowed(strategy, horizon, episode, step, source):
    number, at = source
    own = number == episode.number
    return {
        "future": own and step < at <= step + (horizon or len(episode)),
        "final": own and at == len(episode),
        "episode": own and at >= 1,
        "random": at >= 1,
        "actual": not own and at == DESIRED,
    }[strategy]


@pytest.mark.slow
@pytest.mark.parametrize("graph", [False, True], ids=["flat", "per_node"])
@pytest.mark.parametrize("relabel", ["sample", "episode_end"])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_every_relabelled_row_matches_the_reference(strategy, relabel, graph):
    relabelled = 0
    for seed in ((0, 3), (1, 2))[(STRATEGIES.index(strategy) + graph + (relabel == "sample")) % 2]:
        horizon, n_steps = [(None, 1), (2, 3), (3, 1), (None, 2)][seed]
        world = World(
            seed + 10 * STRATEGIES.index(strategy), graph, ends=seed < 2, goal_selection_strategy=strategy,
            relabel=relabel, horizon=horizon, n_steps=n_steps, priority_share=0.5 * (seed % 2),
        )  # fmt: skip
        for steps in (12, 45):
            world.play(steps)
            for episode, step, source in world.checked_rows(60):
                if source is not None:
                    names = [strategy] if isinstance(strategy, str) else strategy
                    assert any(allowed(name, horizon, episode, step, source) for name in names)
                    assert source[0] in [held.number for held in world.held]
                    relabelled += 1
    assert relabelled > 20


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_plain_replay_matches_the_reference(seed, graph):
    world = World(seed, graph, ends=True, her=False, n_steps=seed + 1)
    for size in (1, 50, 1, 50):
        world.play(30)
        assert [source for _, _, source in world.checked_rows(size)] == [None] * size


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("how", ["pickle", "state"])
def test_a_restored_buffer_goes_on_as_the_original_does(how, graph):
    world, twin = (World(5, graph, relabel="episode_end", copy_info_dict=True) for _ in range(2))
    world.play(70)
    twin.play(70)
    if how == "pickle":
        twin.buffer = pickle.loads(pickle.dumps(twin.buffer))
        twin.buffer.set_env(Rules())
    else:
        state, twin.buffer = twin.buffer.get_state(), World(5, graph, relabel="episode_end", copy_info_dict=True).buffer
        twin.buffer.set_state(state)
    world.play(11)
    twin.play(11)
    ours, theirs = ([(e.number, step, source) for e, step, source in w.checked_rows(60)] for w in (world, twin))
    assert ours == theirs


def tags(world, count):
    observations = world.buffer.sample(count).observations
    return (observations[key][:, :2].int().numpy() for key in ("achieved_goal", "desired_goal"))


def test_transitions_are_drawn_evenly_after_the_ring_wraps():
    world = World(0, capacity=40)
    world.play(100)
    counts = Counter(map(tuple, next(tags(world, 40_000)).tolist()))
    assert set(counts) == {(episode.number, step) for episode in world.held for step in range(len(episode))}
    assert np.allclose(list(counts.values()), 40_000 / len(counts), rtol=0.15)


@pytest.mark.parametrize("n_sampled_goal", [0, 1, 4])
def test_goals_follow_n_sampled_goal_and_the_weights_of_a_mix(n_sampled_goal):
    world = World(0, n_sampled_goal=n_sampled_goal, goal_selection_strategy={"final": 3, "actual": 1}, capacity=60)
    world.play(60)
    states, goals = tags(world, 20_000)
    share = n_sampled_goal / (n_sampled_goal + 1)
    assert (goals[:, 1] != DESIRED).mean() == pytest.approx(0.75 * share, abs=0.015)
    assert (goals[:, 0] != states[:, 0]).mean() == pytest.approx(0.25 * share, abs=0.015)


def test_future_goals_cover_the_horizon_evenly():
    world = World(0, horizon=3, capacity=60)
    world.play(60)
    states, goals = tags(world, 20_000)
    far_from_the_end = np.array([len(world.all[number]) - step >= 3 for number, step in states])
    ahead = (goals - states)[far_from_the_end & (goals[:, 1] != DESIRED), 1]
    assert np.bincount(ahead) / len(ahead) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.02)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_priority_follows_how_far_each_episodes_goal_moved(cap):
    world = World(0, priority_share=0.6, priority_cap=cap, capacity=50)
    world.play(100)
    lengths = np.array([len(episode) for episode in world.held])
    moved = [max(np.linalg.norm(e.achieved(t) - e.achieved(0)) for t in range(len(e) + 1)) for e in world.held]
    weights = lengths * np.minimum(moved, cap or np.inf)
    drawn = Counter(next(tags(world, 40_000))[:, 0].tolist())
    expected = 0.4 * lengths / lengths.sum() + 0.6 * weights / weights.sum()
    assert [drawn[episode.number] / 40_000 for episode in world.held] == pytest.approx(expected, abs=0.008)
