"""Every mistake exits with 2 before training, in a few lines that name the cause and the fix."""

import sys
from pathlib import Path

import pytest
from tiny_runs import tiny

from graphher_cli.cli.main import exit_status
from graphher_cli.errors import UsageError

POINT = "train env.id=toy_run_envs:Point-v0"
SPRINGS = "train env.id=toy_run_envs:Springs-v0"
MISTAKES = {
    # commands and options
    "trian": "Did you mean 'train'?",
    "env=cartpole": "graphher train env=cartpole",
    "train --multirn": "Did you mean '--multirun'?",
    "train --seed 1": "seed=VALUE",
    "train cartpole": "key=value",
    "train --config-dir": "--config-dir/-cd: expected one argument",
    "train --config-dir nowhere": "not a folder",
    "train --config-name nothing": "There is no config 'nothing'",
    "train --config-name nowhere/mine.yaml": "not a folder",
    "train --cfg jb": "job, hydra or all",
    "check -m seed=1,2": "one config",
    "list envs": "Did you mean 'env'?",
    "report": "needs folders",
    "report . threshold=high": "such as 0.9",
    "report . otu=x": "Did you mean 'out'?",
    # keys and names
    "train env=fetch_raech": "Did you mean 'fetch_reach'?",
    "train buffer=hre": "Did you mean 'her'?",
    "train logger=[tensorbord]": "Did you mean 'tensorboard'?",
    "train total_step=5": "Did you mean 'total_steps'?",
    "train +totl_steps=5": "Did you mean 'total_steps'?",
    "train eval.episode=5": "Did you mean 'episodes'?",
    "train zzz=1": "Choose from: algo, buffer, callbacks,",
    "train algo.name=td4": "Did you mean 'td3'?",
    "train algo._target_=mine.Mine": "as in algo=td3",
    "train algo=td3 algo._target_=no_such_module.Mine": "Cannot import",
    "train seed=1,2": "Add -m",
    "train seed=(1": "Cannot read the override",
    "train seed=${nothing}": "nothing",
    "train eval=3": "eval",
    "train ~seed": "seed",
    f"{POINT} algo.gama=0.9": "Did you mean 'gamma'?",
    f"{POINT} policy.net_ach=[8]": "Did you mean 'net_arch'?",
    f"{POINT} buffer.horizn=3": "Did you mean 'horizon'?",
    f"{POINT} pipeline.input.normalize={{}}": "Did you mean 'normalise'?",
    f"{POINT} env.success_key=is_sucess": "Did you mean 'is_success'?",
    f"{POINT} env.kwargs.sise=3": "env.kwargs",
    # values
    f"{POINT} total_steps=-5": "total_steps=-5",
    f"{POINT} total_steps=1.5": "total_steps=1.5",
    f"{POINT} total_steps=true": "total_steps=True",
    f"{POINT} algo.gamma=1.1": "algo.gamma=1.1",
    f"{POINT} algo.learning_rate=nan": "algo.learning_rate=nan",
    f"{POINT} n_envs=0 checkpoint.keep=1": "checkpoint.keep=1",
    f"{POINT} device=gpu": "cuda",
    f"{POINT} buffer.goal_selection_strategy=futur": "future",
    f"{POINT} policy.optimizer_kwargs={{momentum:1}}": "momentum",
    # combinations
    f"{POINT} buffer=her algo=ppo": "Use buffer=rollout, or algo=",
    f"{POINT} buffer=rollout algo=sac": "Use buffer=her, or algo=ppo",
    f"{POINT} algo=dqn": "Use algo=sac",
    f"{POINT} env.kwargs.discrete=true algo=td3": "Use algo=dqn",
    f"{POINT} buffer=graph": "Use buffer=rollout",
    f"{POINT} policy=gnn pipeline.input.entity_graph={{entitys:{{}}}}": "Did you mean 'entities'?",
    f"{POINT} buffer=replay buffer.horizn=3": "buffer.horizn",
    f"{POINT} algo.buffer_size=5": "algo.buffer_size=5",
    f"{POINT} n_envs=2 algo.train_freq=[1,episode]": "n_envs=1",
    f"{POINT} eval.stop_at=0.9 eval.episodes=0": "eval.stop_at=null",
    f"{SPRINGS} policy=mlp": "Use policy=gnn",
    f"{SPRINGS} buffer=rollout": "Use buffer=graph",
    f"{SPRINGS} env.max_nodes=2": "env.max_nodes=",
    "train env=cartpole buffer=her": "achieved_goal",
    # envs
    "train env=gym": "env.id=my_module:MyEnv-v0",
    "train env.id=Pendulum-v0": "Use Pendulum-v1",
    "train env.id=FetchReach-v1": "Use FetchReach-v4",
    "train env.id=FetchReach-v3": "Use FetchReach-v4",
    "train env.id=Hopper-v2": "use Hopper-v5",
    "train env.id=Cartpole-v1": "Did you mean 'CartPole-v1'?",
    "train env.id=no_such_module:Thing-v0": "Install it",
    "train env.id=toy_run_envs:OldApi-v0": "GRAPHHER_TRACEBACK=1",
    # the machine
    f"{POINT} device=cuda:99": "Use device=cpu",
    f"{POINT} algo.buffer_size=1e13": "Lower algo.buffer_size",
    f"{POINT} buffer=rollout algo.n_steps=1e13": "Lower algo.n_steps",
    # folders
    "resume": "needs a run folder",
    "resume nowhere": "does not exist",
    "eval .": "no run.json",
    "eval . --jsn": "Did you mean '--json'?",
    "eval . 5": "key=value",
    f"{POINT} init_from=nowhere": "does not exist",
}
# Only the env's own observations and infos can show these, so the line that announces its steps comes first.
FOUND_BY_MOVING = (f"{POINT} env.success_key=is_sucess", f"{SPRINGS} env.max_nodes=2")


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_is_explained(command, capsys):
    assert exit_status(command.split()) == 2
    printed = capsys.readouterr()
    assert MISTAKES[command] in printed.err
    error = printed.err.partition("\n")[2] if command in FOUND_BY_MOVING else printed.err
    assert error.startswith("error: ") and len(error.splitlines()) <= 4 and len(error) < 600
    assert not printed.out and not list(Path().iterdir())


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "highway_env", None)
    assert exit_status(["train", "env=parking"]) == 2
    assert "[parking]" in capsys.readouterr().err


def test_a_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("GRAPHHER_TRACEBACK", "1")
    with pytest.raises(UsageError) as raised:
        exit_status(["check", *tiny("OldApi", "graph", "ppo")])
    assert isinstance(raised.value.__cause__, TypeError)
