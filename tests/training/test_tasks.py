"""One policy for several tasks: `env.tasks`."""

import json
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from scene_envs import Pusher
from tiny_runs import FAULTY, assert_logs_agree, assert_same_run, info, resume, rows, tiny, train, trained, weights
from toy_run_envs import Point, box

import graphher_cli
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.cli.main import exit_status
from graphher_cli.config.request import Request
from graphher_cli.envs.vector.task_tracker import held_tasks
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder
from graphher_cli.scenes.scene import Scene
from graphher_cli.scenes.shared import shared_scene
from graphher_cli.spaces.keys import TASK_INDEX
from graphher_cli.training.building import build_envs, build_model
from graphher_cli.training.checks import check
from graphher_cli.training.task_inspection import share_goal_facts


class Buttons(gymnasium.Env):
    """One step, in which the `right` button succeeds. Nothing that it shows tells which that is."""

    observation_space, action_space = box(1), gymnasium.spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, right=0, flag="is_success", render_mode=None):
        self.right, self.flag, self.render_mode = right, flag, render_mode

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.right), True, False, {self.flag: action == self.right}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Picky(Point):
    """It has a tolerance of its own. With `by_row`, its compute_reward gives a batch one wrong answer."""

    def __init__(self, tolerance=0.4, by_row=False):
        super().__init__()
        self.tolerance, self.axis = tolerance, None if by_row else -1

    def compute_reward(self, achieved_goal, desired_goal, info):
        is_met = np.linalg.norm(achieved_goal - desired_goal, axis=self.axis) <= self.tolerance
        return np.full(achieved_goal.shape[:-1], is_met - 1.0)


class Flat(Point):
    """Keeps its position and its goal in one vector, in either order."""

    def __init__(self, goal_first=False):
        super().__init__()
        self.observation_space, self.order = box(4), -1 if goal_first else 1

    def observe(self):
        return np.concatenate([self.position, self.goal][:: self.order])


class Sided(Pusher):
    """A pusher whose finger's columns may be `swapped`, with a `tolerance` of its own."""

    def __init__(self, tolerance=40.0, swapped=False):
        super().__init__()
        self.TOLERANCE, self.order = tolerance, -1 if swapped else 1

    def _observation(self):
        return super()._observation() | {"observation": self.finger[:: self.order].copy()}


for _env, _limit in ((Buttons, 1), (Picky, 7), (Flat, 7), (Sided, 50)):
    gymnasium.register(f"{_env.__name__}-v0", _env, max_episode_steps=_limit)

# No button is right in `never`.
BUTTONS = "env.id=Buttons-v0", "env.kwargs.right=0", "env.tasks={a:{},b:{right:1,flag:succeed},never:{right:9}}"
POINTS = "env.tasks={plain:{},other:{options:1}}", "scene=null"
FLAT = "env.id=Flat-v0", "env.goal={achieved:[0,1],desired:[2,3]}", "scene=null"
FLAT += ("env.tasks={wide:{},narrow:{goal_first:true,goal:{achieved:[2,3],desired:[0,1],tolerance:0.01}}}",)


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert exit_status(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def untrained(overrides):
    with check(Request.parse(overrides).draft()) as checked:
        envs = build_envs(checked.settings, checked.task.interface, checked.task.rule)
        model = build_model(checked.settings, envs, checked.input_pipeline, "cpu", checked.task.env)
        share_goal_facts(model, checked.task_probes)
        return model


@pytest.fixture(scope="module")
def buttons(tmp_path_factory):
    learning = "total_steps=1000", "algo.learning_rate=0.01", "eval.every=500", "log.every=500", "checkpoint.every=null"
    return trained(tmp_path_factory.mktemp("buttons") / "run", tiny("Point", "rollout", "a2c", *BUTTONS, *learning))


def test_one_policy_learns_tasks_that_look_alike_and_each_is_counted(buttons):
    last, episodes = rows(buttons, "metrics")[-1], rows(buttons, "episodes")
    assert [float(last[f"eval/{name}/success_rate"]) for name in ("a", "b", "never")] == [1, 1, 0]
    assert float(last["eval/success_rate"]) == pytest.approx(2 / 3)
    assert_logs_agree(buttons)
    for name, totals in info(buttons)["outcomes"]["tasks"].items():
        for outcome in ("success", "failed", "truncated", "terminated"):
            logged = sum(int(row[f"result/{name}/{outcome}"]) for row in rows(buttons, "metrics"))
            assert totals[outcome] == logged == sum(int(one[outcome]) for one in episodes if one["task"] == name)


def test_a_failing_task_gets_more_steps_and_a_solved_one_keeps_some(buttons):
    late = Counter(episode["task"] for episode in rows(buttons, "episodes")[-280:])
    assert 3 * late["a"] < late["never"] <= 5.2 * min(late["a"], late["b"])


def test_each_command_takes_one_task_with_its_own_observations(buttons, capsys):
    whole = evaluated(capsys, buttons, "episodes=3")
    assert whole["episodes"] == 9
    assert evaluated(capsys, buttons, "episodes=3", "task=b") == {"step": whole["step"]} | whole["tasks"]["b"]
    assert evaluated(capsys, buttons, "episodes=3", "task=b", "env.kwargs.right=0")["success_rate"] == 0
    agent = graphher_cli.load(buttons)
    assert [agent.controller(task=name)(np.zeros(1, np.float32)) for name in "ab"] == [0, 1]
    with pytest.raises(UsageError, match="task=NAME, from: a, b, never"):
        agent.controller()
    for command, out in (("video", "b.mp4"), ("record", "data"), ("export", "b.onnx")):
        arguments = [command, str(buttons), f"out={out}", *["episodes=1"] * (command != "export")]
        assert exit_status(arguments) == exit_status([*arguments, "task=c"]) == 2
        assert exit_status([*arguments, "task=b"]) == 0
    assert "success 100%" in capsys.readouterr().out
    assert onnxruntime.InferenceSession("b.onnx").run(["action"], {"observation": np.zeros((1, 1), "f")})[0] == [1]


def test_init_from_keeps_the_old_tasks_in_a_set_of_another_size_and_order(buttons):
    tasks = "env.tasks={new:{right:2},b:{right:1},another:{},a:{}}"
    run = trained("run", tiny("Point", "rollout", "a2c", *BUTTONS[:2], tasks, "total_steps=20", f"init_from={buttons}"))
    assert [info(run)["last_eval"]["tasks"][name]["success_rate"] for name in "ab"] == [1, 1]


def test_the_report_has_a_table_a_heat_map_and_a_hint_for_the_failing_task(buttons, capsys):
    assert exit_status(["report", str(buttons)]) == 0
    lines = capsys.readouterr().out.splitlines()
    table = {line.split()[0]: line.split()[1] for line in lines if line.startswith(("a ", "b ", "never "))}
    assert table == {"a": "1.00", "b": "1.00", "never": "0.00"}
    assert any(line.startswith("hint:") and "Task never: 0% of episodes" in line for line in lines)
    assert Path("report/figures/gym_id_buttons_v0_tasks.png").is_file()


@pytest.mark.parametrize(
    ("overrides", "tolerances"),
    [
        (("env.id=Picky-v0", "env.tasks={a:{},b:{tolerance:0.1}}", "scene=null"), [0.4, 0.1]),
        (("env.id=Picky-v0", "env.tasks={a:{},b:{tolerance:0.1,by_row:true}}", "scene=null"), [0.4, 0.1]),
        ((*FLAT, "env.goal.tolerance=0.3", "env.goal.reward=tolerance"), [0.3, 0.01]),
    ],
)
def test_hindsight_judges_each_row_by_its_own_task(overrides, tolerances):
    model = untrained(tiny("Point", "her", "ddpg", *overrides, "algo.buffer_size=400", "algo.n_steps=1"))
    batch = model.learn(100).replay_buffer.sample(400)
    after = {key: values.numpy() for key, values in batch.next_observations.items()}
    distances, tasks = np.linalg.norm(after["achieved_goal"] - after["desired_goal"], axis=1), after["task"].astype(int)
    assert np.array_equal(batch.rewards.numpy().ravel(), (distances <= np.take(tolerances, tasks.ravel())) - 1.0)
    assert set(tasks.ravel()[(distances > tolerances[1]) & (distances < tolerances[0])]) == {0, 1}
    assert model.replay_buffer.contract.facts.info_keys == [TASK_INDEX] and model.replay_buffer.store.infos is None


def test_hindsight_follows_the_tasks_through_a_curriculum():
    stage = "curriculum=[{kwargs:{tolerance:0.9},steps:40}]"
    run = trained("run", tiny("Point", "her", "ddpg", "env.id=Picky-v0", "env.tasks={a:{},b:{}}", "scene=null", stage))
    assert rows(run, "metrics")[-1]["curriculum/stage"] == "2"


def test_each_task_may_scale_its_own_rewards():
    scaled = *BUTTONS[:2], "env.tasks={a:{},b:{}}", "pipeline.learner.reward_scale.scale={b:0.25}"
    model = untrained(tiny("Point", "rollout", "a2c", *scaled, "algo.n_steps=30"))
    model.collect(model.start_learning(60))
    tasks, rewards = model.rollout_buffer.observations["task"].ravel(), model.rollout_buffer.rewards.ravel()
    assert [set(rewards[tasks == index]) for index in (0, 1)] == [{0, 1}, {0, 0.25}]
    with pytest.raises(UsageError, match="'c', which is not among"):
        untrained(tiny("Point", "her", "ddpg", *POINTS, "pipeline.learner.reward_scale.scale={c:2}"))


@pytest.mark.slow
@pytest.mark.parametrize("learner", [("her", "ddpg"), ("rollout", "ppo")])
def test_a_stop_leaves_no_trace_in_the_result(learner, monkeypatch):
    overrides = tiny("Point", *learner, *POINTS, FAULTY, "pipeline.env.frame_stack={frames:2}")
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:13")
        assert train("run", overrides) == 143
    assert resume("run") == 0
    assert_same_run("run", trained("alone", overrides))


@pytest.mark.slow
def test_workers_change_nothing():
    overrides = tiny("Point", "her", "ddpg", *POINTS, "total_steps=60", "n_envs=1", "eval.episodes=5")
    alone, shared = trained("alone", overrides), trained("run", overrides, "workers=true", "eval.workers=1")
    assert_same_run(shared, alone)


def test_each_task_has_its_own_goal_and_the_same_command_extends_the_run():
    overrides = tiny("Point", "her", "ddpg", *FLAT, "total_steps=30")
    run = trained("run", overrides)
    wide, narrow = (SavedRun(run, task=name) for name in ("wide", "narrow"))
    assert wide.settings.env.goal.tolerance > narrow.settings.env.goal.tolerance == 0.01
    action, _ = narrow.agent.predict(narrow.build_env().reset(seed=0)[0], deterministic=True)
    bare = Flat(goal_first=True).reset(seed=0)[0]
    assert np.array_equal(graphher_cli.load(run).controller(task="narrow")(bare), action)
    assert train(run, overrides, "total_steps=40") == 0 and info(run)["steps"] == 40
    assert train("turning", overrides, "env.tasks.wide.goal.angles=[1]") == 2


def test_graph_policies_are_told_the_task_and_padding_holds_the_largest():
    springs = "env.id=graphher/SpringNetwork-v0", "env.max_episode_steps=7", "env.kwargs.n_nodes=3", "total_steps=60"
    run = trained("run", tiny("Springs", "her", "td3", *springs, "env.tasks={a:{},b:{},c:{n_nodes:7}}"))
    a, b = (SavedRun(run, task=name) for name in "ab")
    start = a.build_env().reset(seed=0)[0]
    assert weights(run) and not np.array_equal(*(one.agent.predict(start, deterministic=True)[0] for one in (a, b)))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ("{a:{},b:{size:3}}", "Task 'b' cannot share a policy with 'a': its 'observation' is of shape (3,)"),
        ("{a:{},b:{discrete:true}}", "Task 'b' cannot share a policy with 'a': its actions are Discrete(4)"),
        ("{a:{},b:{id:Flat-v0}}", "Task 'b' cannot share a policy with 'a': its observation has the keys"),
        ("{a:{},b:{sise:3}}", "env.tasks.b: Cannot build"),
        ("{a:{},b:{goal:{achieved:[0]}}}", "env.tasks.b.goal.desired"),
        ("{a:{},sampled:{}}", "'sampled' cannot name a column"),
        ("{a:3}", "env.tasks"),
    ],
)
def test_a_task_that_does_not_fit_is_refused_by_name(tasks, message, capsys):
    assert train("run", tiny("Point", "her", "ddpg", f"env.tasks={tasks}")) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.slow
def test_tasks_share_what_their_scenes_agree_on():
    overrides = tiny("Point", "her", "ddpg", "env.id=Sided-v0", "env.tasks={a:{},b:{tolerance:25}}", "total_steps=30")
    scene = RunFolder(trained("run", overrides)).read_config()["scene"]
    assert scene["effector"]["position"] == [0, 1]
    assert [scene["tasks"][name]["tolerance"] for name in "ab"] == pytest.approx([40, 25], rel=0.05)
    assert train("run", overrides, "total_steps=40") == 0
    assert train("more", overrides, "init_from=run", "env.tasks={c:{tolerance:60}}") == 0


@pytest.mark.slow
def test_a_declared_scene_keeps_its_play_under_init_from():
    overrides = tiny("Point", "her", "ddpg", "env.id=Sided-v0", "env.tasks={a:{},b:{}}", "total_steps=30")
    overrides += ["scene={effector:{position:[0,1],actions:[0,1]}}", "eval.episodes=0"]
    runs = trained("first", overrides), trained("second", overrides, "init_from=first")
    assert all(RunFolder(run).read_config()["algo"]["play"] for run in runs)


@pytest.mark.slow
def test_an_env_that_contradicts_the_scene_is_refused(capsys):
    sided = tiny("Point", "her", "ddpg", "env.id=Sided-v0", "scene={effector:{position:[0,1],actions:[0,1]}}")
    assert train("run", sided, "env.per_env_kwargs=[{},{swapped:true}]") == 2
    assert "env.per_env_kwargs.1 does not share the run's scene" in capsys.readouterr().err
    assert train("run", sided, "env.tasks={a:{},b:{swapped:true}}") == 2
    assert "env.tasks.b: " in capsys.readouterr().err


def test_a_shared_scene_keeps_no_claim_that_one_task_lacks():
    base = {"columns": 6, "effector": {"position": [0, 1], "actions": [0, 1]}, "mirrors": {"x": 0.0}, "ignore": [4, 5]}
    first = Scene.checked(base | {"tolerance": 1})
    assert shared_scene({"a": first, "b": first})["mirrors"] == {"x": 0}
    other = Scene.checked(base | {"tolerance": 3, "ignore": [5], "object": {"yaw": 2}})
    shared = Scene.checked(shared_scene({"a": first, "b": other}))
    assert (shared.tolerance, shared.ignore, shared.object.yaw, shared.mirrors) == (2, [5], None, {})
    with pytest.raises(UsageError, match=r"'a' and 'b' differ in scene\.effector\.position"):
        shared_scene({"a": first, "b": Scene.checked(base | {"effector": {"position": [1, 0], "actions": [0, 1]}})})


@pytest.mark.parametrize(("count", "n_envs", "each"), [(3, 4, 3), (50, 5, 10), (49, 5, 10), (50, 4, 13), (50, 7, 10)])
def test_the_envs_hold_every_task_with_few_copies(count, n_envs, each):
    names = list(map(str, range(count)))
    held = [held_tasks(names, n_envs, env) for env in range(n_envs)]
    copies = Counter(name for tasks in held for name in tasks)
    assert {len(tasks) for tasks in held} == {each} and copies.keys() == set(names)
    assert max(copies.values()) - min(copies.values()) <= 1
