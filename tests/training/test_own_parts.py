"""Wrappers, env classes, callbacks, extractors, noise and schedules, given by the config alone."""

import json
import sys

import numpy as np
import pytest
import toy_part_envs
from tiny_runs import (
    FAULTY,
    assert_same_run,
    info,
    resume,
    rows,
    same_weights,
    tiny,
    train,
    trained,
    unregistered,
    weights,
)

import graphher_cli
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.algorithms import A2C
from graphher_cli.cli.main import exit_status
from graphher_cli.config.instantiating import instantiate
from graphher_cli.errors import UsageError
from graphher_cli.training.snapshot import get_numeric_state, set_numeric_state

NOISE = "stable_baselines3.common.noise"
LINEAR = "_target_:stable_baselines3.common.utils.LinearSchedule,end_fraction:1"
TIME_AWARE = "{_target_:gymnasium.wrappers.TimeAwareObservation}"
TIME_LIMIT = "{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:3}"


class OwnLoop(A2C):
    def learn(self, *args, **kwargs):
        return self


def columns(algo="a2c", *more):
    return unregistered("Columns", algo, "mlp", *more)


def test_wrappers_apply_innermost_first_in_training_and_in_the_stored_run():
    run = trained("run", columns("a2c", f"env.wrappers=[{TIME_LIMIT},{TIME_AWARE}]"))
    assert {row["length"] for row in rows(run, "episodes")} == {"3"}
    saved = SavedRun(run)
    with saved.build_env() as env:
        assert env.observation_space.high[-1] == 3
        assert saved.play(env, 1)[0]["length"] == 3
    assert graphher_cli.load(run).predict(np.zeros(6, np.float32))[0].shape == (2,)


@pytest.mark.parametrize("text", ["${seed}", "a\\${b}", "${", "back\\slash"])
def test_a_users_text_is_not_interpolated_again(text):
    assert instantiate(
        {"_target_": "toy_part_envs.Labelled", "label": [text]}, "key", toy_part_envs.Columns()
    ).label == [text]


def test_a_list_becomes_a_tuple_only_where_the_class_asks_for_one():
    env = toy_part_envs.Columns()
    reshaped = instantiate({"_target_": "gymnasium.wrappers.ReshapeObservation", "shape": [5, 1]}, "key", env)
    assert reshaped.observation_space.shape == (5, 1)
    assert instantiate({"_target_": "toy_part_envs.Labelled", "label": [5, 1]}, "key", env).label == [5, 1]


@pytest.mark.slow
def test_a_callback_writes_into_its_own_job_of_a_sweep_also_after_a_move(tmp_path):
    saver = "_target_:stable_baselines3.common.callbacks.CheckpointCallback,save_freq:20,save_path:'${run_dir}/zips'"
    assert (
        exit_status(["train", "-m", *columns("a2c", f"callbacks=[{{{saver}}}]", "seed=0,1", "hydra.sweep.dir=s")]) == 0
    )
    (tmp_path / "s" / "1").rename("moved")
    assert resume("moved", "total_steps=60") == 0
    assert [len(list((tmp_path / run / "zips").iterdir())) for run in ("s/0", "moved")] == [2, 3]


def test_noise_and_schedules_resume_exactly(monkeypatch):
    noise = f"algo.action_noise={{_target_:{NOISE}.OrnsteinUhlenbeckActionNoise,sigma:[0.5,2]}}"
    rate = "algo.learning_rate={_target_:toy_part_envs.halving,_partial_:true,start:0.01}"
    overrides = tiny("Point", "her", "td3", "scene=null", "total_steps=60", FAULTY, rate)
    whole = trained("whole", overrides, noise)
    assert float(rows(whole, "metrics")[-1]["train/learning_rate"]) == 0.005
    assert not same_weights(weights(whole), weights(trained("quiet", overrides)))
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:18")
        assert train("run", overrides, noise) == 143
    assert resume("run") == 0
    assert_same_run("run", whole)


def test_a_noise_with_its_own_generator_is_restored():
    class Own:
        def __init__(self):
            self.random, self.count = np.random.default_rng(), 0

    first, second = Own(), Own()
    first.count = 3
    set_numeric_state(second, get_numeric_state(first))
    assert (second.count, second.random.random()) == (3, first.random.random())


def test_ppos_clip_range_takes_a_schedule():
    run = trained("run", columns("ppo", f"algo.clip_range={{{LINEAR},start:0.3,end:0.1}}", "log.every=20"))
    assert [float(row["train/clip_range"]) for row in rows(run, "metrics")] == pytest.approx([0.2, 0.1])


@pytest.mark.parametrize("algo", ["a2c", "sac"])
def test_a_callback_logs_and_ends_the_run_with_its_rollout(algo):
    toy_part_envs.CALLS.clear()
    overrides = columns(algo, "callbacks=[{_target_:toy_part_envs.Watcher,stop_at:27}]")
    run = trained("run", overrides)
    assert (info(run)["status"], info(run)["steps"], info(run)["last_eval"]["step"]) == ("finished", 30, 30)
    assert float(rows(run, "metrics")[-1]["mine/step"]) == 30
    assert resume(run) == 0 and info(run)["steps"] == 30
    assert resume(run, "total_steps=50") == 0
    assert toy_part_envs.CALLS == [("start", 0), ("end", 30), ("start", 30), ("end", 50)]


def test_an_extractor_is_trained_and_loads_only_if_trusted(monkeypatch):
    extractor = "policy.features_extractor_class=toy_part_envs.Encoder"
    kwargs = "policy.features_extractor_kwargs={size:7,activation:{_target_:torch.nn.Tanh,_partial_:true}}"
    run = trained("run", columns("sac", extractor, kwargs))
    first = weights(run)["actor.features_extractor.layers.0.weight"]
    assert resume(run, "total_steps=50") == 0
    assert first.shape == (7, 5) and not first.equal(weights(run)["actor.features_extractor.layers.0.weight"])
    assert "Tanh" in str(graphher_cli.load(run, trust_code=True).policy.actor.features_extractor)
    monkeypatch.delitem(sys.modules, "toy_part_envs")
    with pytest.raises(UsageError, match="trust_code=True"):
        graphher_cli.load(run)
    assert "toy_part_envs" not in sys.modules


@pytest.mark.slow
def test_variants_info_keys_and_sampled_actions_reach_logs_eval_and_report(capsys):
    more = ("eval.variants={fast:{speed:2}}", "log.info_keys=[speed,last_reward]", "eval.sampled=true")
    run = trained("run", columns("a2c", *more))
    assert same_weights(weights(run), weights(trained("plain", columns("a2c"))))
    episodes, last = rows(run, "episodes"), rows(run, "metrics")[-1]
    assert float(last["result/last_reward"]) == pytest.approx(np.mean([float(e["last_reward"]) for e in episodes[-2:]]))
    assert (float(last["eval/speed"]), float(last["eval/fast/speed"])) == (0.3, 2)
    assert len({last["eval/return"], last["eval/fast/return"], last["eval/sampled/return"]}) == 3
    for flag, column in (("true", "eval/return"), ("false", "eval/sampled/return")):
        capsys.readouterr()
        assert exit_status(["eval", "run", "episodes=1", f"deterministic={flag}", "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["return"], result["speed"]) == (float(last[column]), 0.3)
    assert exit_status(["report", "run"]) == 0
    assert "eval/fast/speed" in capsys.readouterr().out
    assert float(rows("report", "summary")[0]["eval/fast/speed"]) == 2


@pytest.mark.parametrize(
    ("algo", "override", "message"),
    [
        ("a2c", "env.id=toy_part_envs:Missing", "my_module:MyEnv"),
        ("a2c", "env.wrappers=[{shape:2}]", "needs a _target_"),
        ("a2c", "env.wrappers=[gymnasium.wrappers.TimeAwareObservation]", "needs a _target_"),
        ("a2c", "env.wrappers=[{_target_:nowhere.Wrapper}]", "module installed or in the current folder"),
        ("a2c", "env.wrappers=[{_target_:toy_part_envs.Labelled}]", "'label'"),
        ("a2c", "env.wrappers=[{_target_:builtins.str}]", "env.wrappers[0] gives a str"),
        ("a2c", "env.kwargs.where=key", "env.drop_keys=[mission]"),
        ("a2c", "env.drop_keys=[mission]", "no key of the observation"),
        ("a2c", "callbacks=[{_target_:toy_part_envs.Columns}]", "BaseCallback"),
        ("a2c", "algo.learning_rate={_target_:toy_part_envs.halving,start:1}", "_partial_: true"),
        ("a2c", f"algo.learning_rate={{{LINEAR},start:1,end:-1}}", "gives [1.0, 0.0, -1.0]"),
        ("a2c", f"algo.action_noise={{_target_:{NOISE}.NormalActionNoise,sigma:1}}", "Unknown key 'algo.action_noise'"),
        ("sac", f"algo.action_noise={{_target_:{NOISE}.NormalActionNoise,sigma:[1,2,3]}}", "shape (2,)"),
        ("a2c", "policy.features_extractor_class=toy_part_envs.Encoder", "features_extractor_kwargs"),
        ("a2c", f"algo._target_={__name__}.OwnLoop", "overrides learn"),
        ("a2c", "env.wrappers=[{_target_:gymnasium.wrappers.NormalizeObservation}]", "NormalizeObservation"),
        ("a2c", "log.info_keys=[label]", "not one number"),
        ("a2c", "log.info_keys=[return]", "cannot name a column"),
        ("a2c", "eval.variants={other:{where:info}}", "eval.variants.other: The policy was trained with"),
    ],
)
def test_a_bad_part_is_refused_before_anything_is_written(algo, override, message, capsys, tmp_path):
    assert train("run", columns(algo, override)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
