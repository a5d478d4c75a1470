import numpy as np
import pytest
import torch
from gymnasium import spaces
from tiny_runs import assert_same_run, info, resume, rows, train, trained, unregistered, weights
from toy_part_envs import Lamp, Pictures

import graphher_cli
from graphher_cli.algorithms import DQN, SAC, sampling
from graphher_cli.cli.main import exit_status
from graphher_cli.pipelines import Pipeline, RandomShift
from graphher_cli.policies.image_encoder import ChannelScaler
from graphher_cli.runs.folder import RunFolder
from graphher_cli.spaces.features import channels_first, conv_shape, is_image, is_picture


def lamp(algo, *more):
    return unregistered("Lamp", algo, "cnn", f"env.kwargs.discrete={algo in ('dqn', 'ppo')}", *more)


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        *(((20, 30), (1, 20, 30)), ((20, 30, 3), (3, 20, 30)), ((4, 20, 30), (4, 20, 30)), ((7, 7, 20), (20, 7, 7))),
        *(((2, 20, 30, 3), (6, 20, 30)), ((2, 3, 20, 30), (6, 20, 30))),
    ],
)
def test_channels_are_found_in_any_layout(shape, expected):
    assert is_image(pixels(*shape)) and conv_shape(pixels(*shape)) == expected
    height = shape.index(expected[1])
    ramp = torch.arange(expected[1]).reshape(-1, *[1] * (len(shape) - height - 1)).expand(2, *shape)
    assert channels_first(pixels(*shape), ramp).equal(torch.arange(expected[1])[:, None].expand(2, *expected))


def test_tables_are_no_images():
    assert not any(
        map(is_image, [pixels(128), pixels(5, 7), spaces.Box(0, 1, (20, 20), np.uint8), spaces.Box(0, 255, (9, 9, 3))])
    )


@pytest.mark.parametrize("algo", ["ppo", "ddpg", "tqc", "dqn"])
def test_auto_takes_a_cnn_and_each_kind_of_algorithm_trains_its_encoder(algo):
    run = trained("run", lamp(algo, "total_steps=30"))
    assert RunFolder(run).read_config()["policy"]["name"] == "cnn"
    before = weights(run)
    assert resume(run, "total_steps=40") == 0
    name = next(name for name in before if name.endswith("towers.0.0.weight"))
    assert not before[name].equal(weights(run)[name])
    assert len(graphher_cli.load(run).predict(np.zeros((3, 8, 8, 3), np.uint8))[0]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        lamp(
            "ppo",
            "total_steps=300",
            "algo.n_steps=50",
            "algo.batch_size=25",
            "algo.learning_rate=0.005",
            "algo.gamma=0",
        ),
        lamp(
            "td3",
            "total_steps=150",
            "algo.gradient_steps=5",
            "algo.batch_size=16",
            "algo.gamma=0",
            "algo.exploration_noise=1",
        ),
    ],
    ids=["ppo", "td3"],
)
def test_it_learns_from_the_picture(overrides):
    assert (
        info(trained("run", overrides, "eval.every=null", "eval.episodes=5", "policy.net_arch=[32]"))["last_eval"][
            "return"
        ]
        == 5
    )


@pytest.mark.parametrize("goals", ["vector", "image"])
def test_stacked_shifted_pictures_with_hindsight_resume_exactly(goals):
    pieces = ("pipeline.env.frame_stack.frames=3", "pipeline.learner.random_shift.pad=1")
    overrides = lamp(
        "sac", f"env.kwargs.goals={goals}", "algo.buffer_size=25", "eval.every=20", "log.every=20", *pieces
    )
    whole, run = trained("whole", overrides, "total_steps=60"), trained("run", overrides)
    assert resume(run, "total_steps=60") == 0
    assert_same_run(run, whole)
    assert float(rows(run, "metrics")[-1]["her/rewarded_share"]) > 0
    assert weights(run)["encoder.towers.0.0.weight"].shape[1] == (15 if goals == "image" else 9)


def test_sb3s_own_extractor_gets_what_it_expects_and_needs_no_trust():
    nature = "policy.features_extractor_class=stable_baselines3.common.torch_layers.NatureCNN"
    policy = graphher_cli.load(
        trained("run", lamp("a2c", "env.kwargs.shape=[36,40,3]", nature, "total_steps=10"))
    ).policy
    seen = []
    policy.features_extractor.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    policy.predict({"observation": np.full((36, 40, 3), 51, np.uint8)})
    assert seen[0].equal(torch.full((1, 3, 36, 40), 0.2))


def test_the_gather_keeps_to_its_bytes_and_a_zip_keeps_the_encoder(monkeypatch):
    model = SAC("CnnPolicy", Lamp(), learning_starts=99, policy_kwargs={"net_arch": [8]}, seed=0).learn(10)
    monkeypatch.setattr(sampling, "GATHER_BYTES", 8 * 2 * 8 * 8 * 3)
    sizes, sample = [], model.replay_buffer.sample
    monkeypatch.setattr(model.replay_buffer, "sample", lambda size, env: sizes.append(size) or sample(size, env))
    model.train(5, batch_size=4)
    assert sizes == [8, 8, 4]
    model.save("model")
    picture = Lamp().show(1)
    assert SAC.load("model").predict(picture, deterministic=True)[0] == model.predict(picture, deterministic=True)[0]


@pytest.mark.parametrize("shape", [(9, 11, 3), (2, 9, 11), (2, 9, 11, 3)])
def test_random_shift_is_a_crop_of_the_padded_picture(shape):
    leaves = {prefix + key: pixels(*shape) for prefix in ("", "next.") for key in ("view", "goal")}
    pipeline = Pipeline([RandomShift(2)], spaces.Dict(leaves | {"action": spaces.Box(-1, 1, (1,))}))
    torch.manual_seed(0)
    picture = torch.randint(256, (1, *shape), dtype=torch.uint8)
    output = pipeline(dict.fromkeys(leaves, picture.expand(300, *shape)) | {"action": torch.zeros(300, 1)})
    padded = np.pad(channels_first(pixels(*shape), picture)[0], ((0, 0), (2, 2), (2, 2)), "edge")
    crops = {padded[:, y : y + 9, x : x + 11].tobytes() for y in range(5) for x in range(5)}
    assert {row.numpy().tobytes() for row in channels_first(pixels(*shape), output["view"])} == crops
    assert output["view"].equal(output["goal"]) and not output["view"].equal(output["next.view"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (unregistered("Columns", "a2c", "cnn", "policy=cnn"), "needs a picture"),
        (lamp("a2c", "pipeline.learner.random_shift.pad=1"), "needs replayed transitions"),
        (lamp("sac", "pipeline.learner.random_shift.pad=8"), "Lower its pad"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message, capsys):
    assert train("run", overrides) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_export_takes_bytes(capsys):
    assert exit_status(["export", str(trained("run", lamp("td3", "env.kwargs.goals=vector")))]) == 0
    assert "uint8    (batch, 8, 8, 3)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["camera beside millimetres", "uint16 beside a camera", "channels of two scales", "brightness", "edge"]
)
def test_every_part_of_a_picture_is_seen_whatever_its_units(kind):
    options = {"gamma": 0, "learning_rate": 1e-3, "batch_size": 16, "exploration_final_eps": 1, "seed": 0}
    options |= {"learning_starts": 100, "train_freq": 10, "gradient_steps": 10, "policy_kwargs": {"net_arch": [32]}}
    model, env = DQN("CnnPolicy", Pictures(kind), **options).learn(220), Pictures(kind)
    assert all(model.predict(env.reset(seed=seed)[0], deterministic=True)[0] == env.state for seed in range(20))


def test_a_channels_statistics_are_those_of_all_training_batches():
    pictures = torch.randn(6, 4, 2, 5, 5) * torch.tensor([1e3, 1e-2])[:, None, None] + torch.rand(6, 1, 2, 1, 1)
    scaler = ChannelScaler(2)
    for batch in pictures:
        scaler(batch)
    scaler.eval()(pictures[0] + 1e6)
    variance, mean = torch.var_mean(scaler(pictures.flatten(0, 1)), (0, 2, 3), correction=0)
    assert mean.tolist() == pytest.approx([0, 0], abs=1e-4) and variance.tolist() == pytest.approx([1, 1], abs=1e-3)


def test_auto_gives_a_cnn_to_large_grids_of_any_type():
    assert is_picture(spaces.Box(0, 3000, (24, 24, 1))) and is_picture(spaces.Box(0, 65535, (1, 16, 16), np.uint16))
    assert not is_picture(spaces.Box(0, 1, (8, 8, 12)))


def test_sb3s_extractor_takes_float_pictures_by_sb3s_own_recipe(capsys):
    nature = "policy.features_extractor_class=stable_baselines3.common.torch_layers.NatureCNN"
    overrides = ["check", *lamp("a2c", "env.kwargs.shape=[36,36,1]", "env.kwargs.dtype=float32", nature)]
    assert exit_status(overrides) == 2
    assert "policy.normalize_images=false" in capsys.readouterr().err
    assert exit_status([*overrides, "policy.normalize_images=false"]) == 0
