import os
import signal
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageColor

import graphher_cli
from graphher_cli.cli.main import exit_status
from graphher_cli.envs import gl
from graphher_cli.envs.tasks.common import BLUE, GREEN, INK, ORANGE
from graphher_cli.runs.folder import RunFolder
from graphher_cli.video.camera import CAPTION_HEIGHT, RED

BRIEF = ["algo=a2c", "algo.n_steps=4", "n_envs=1", "total_steps=8", "eval.episodes=0"]
RECORDED = ["eval.episodes=2", "eval.every=4", "eval.video=true"]


class Blind(gymnasium.Env):
    """Episodes of three steps, of which every second one succeeds."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.episodes, self.drift = 0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        noise = np.random.normal() + self.drift
        return np.float32([noise]), noise * action, False, False, {"is_success": self.episodes % 2 == 1}


class Lamp(Blind):
    """Its frames are small and of odd size, and drawing them disturbs its state and the global RNG."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode=None, fault=None):
        super().__init__()
        self.render_mode, self.fault = render_mode, fault

    def render(self):
        self.drift += np.random.normal()
        if self.fault == "signal":
            signal.raise_signal(signal.SIGTERM)
        if self.fault == "crash" and self.episodes > 1:
            raise OSError("the bulb blew")
        return None if self.fault == "blank" else np.full((33, 55, 3), 255, np.uint8)


gymnasium.register("VideoBlind-v0", Blind, max_episode_steps=3)
gymnasium.register("VideoLamp-v0", Lamp, max_episode_steps=3)
LAMP = ["env=gym", "env.id=VideoLamp-v0"]


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def no_gl(monkeypatch):
    monkeypatch.setattr(gl, "works", lambda backend: False)


def read_mp4(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


def shows(pixels, colour):
    return (np.abs(np.asarray(pixels, int) - ImageColor.getrgb(colour)).max(axis=-1) < 20).any()


def caption_colour(frame):
    return next(colour for colour in (INK, GREEN, RED) if shows(frame[2, 2], colour))


@pytest.mark.slow
def test_each_episode_ends_on_its_outcome(capsys):
    run = graphher_cli.train([*LAMP, *BRIEF])
    assert exit_status(["video", str(run), "episodes=2"]) == 0
    colours = [caption_colour(frame) for frame in read_mp4(run / "video.mp4")]
    assert colours == [INK] * 3 + [GREEN] * 2 + [INK] * 3 + [RED] * 2
    assert [line.split(",")[0] for line in capsys.readouterr().out.splitlines()[:2]] == [
        "episode 1: success",
        "episode 2: failed",
    ]


@pytest.mark.slow
def test_a_graph_task_makes_a_gif_without_gl_also_on_a_larger_graph(no_gl):
    run, blue = graphher_cli.train(["env=spring_network", "buffer=graph", *BRIEF]), {}
    for nodes in (3, 20):
        out = f"new: folder/{nodes}, nodes.gif"
        overrides = [f"env.kwargs.n_nodes={nodes}", "env.max_episode_steps=2"]
        assert exit_status(["video", str(run), f"out={out}", "episodes=1", *overrides]) == 0
        with Image.open(out) as gif:
            assert (gif.format, gif.info["loop"]) == ("GIF", 0)
            assert gif.n_frames >= 3
            view = np.array(gif.convert("RGB"))[CAPTION_HEIGHT:]
        assert shows(view, BLUE) and shows(view, ORANGE)  # nodes and goals
        blue[nodes] = (view[..., 2].astype(int) - view[..., 0] > 100).sum()
    assert blue[20] > 3 * blue[3]


@pytest.mark.slow
@pytest.mark.gl
def test_mujoco_is_drawn_without_a_display():
    run = graphher_cli.train(["env=fetch_reach", "buffer=rollout", "env.max_episode_steps=2", *BRIEF])
    assert exit_status(["video", str(run), "episodes=1", "fps=1"]) == 0
    frames = read_mp4(run / "video.mp4")
    assert len(frames) == 3
    assert frames[0][CAPTION_HEIGHT:].std(axis=(0, 1)).min() > 20
    assert "MUJOCO_GL" not in os.environ


@pytest.mark.slow
def test_without_gl_training_goes_on_and_video_names_the_packages(no_gl, capsys):
    run = graphher_cli.train(["env=point_maze", "buffer=rollout", "env.max_episode_steps=2", *BRIEF, *RECORDED])
    assert RunFolder(run).read_info()["status"] == "finished"
    assert capsys.readouterr().err.count("libegl1") == 1
    assert exit_status(["video", str(run)]) == 2
    assert "apt-get install libegl1 libgl1-mesa-dri libopengl0" in capsys.readouterr().err


def test_the_users_back_end_is_kept_and_reported_if_it_fails(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "crayons")
    with gl.off_screen() as problem:
        assert os.environ["MUJOCO_GL"] == "crayons"
    assert "MUJOCO_GL=crayons does not work" in problem


@pytest.mark.slow
def test_recording_changes_no_result():
    plain = graphher_cli.train([*LAMP, *BRIEF, *RECORDED, "eval.video=false"])
    filmed = graphher_cli.train([*LAMP, *BRIEF, *RECORDED])
    assert sorted(path.name for path in (filmed / "videos").iterdir()) == [f"step-{step:012d}.mp4" for step in (4, 8)]
    assert len(read_mp4(filmed / "videos/step-000000000008.mp4")) == 5
    assert (plain / "episodes.csv").read_text() == (filmed / "episodes.csv").read_text()
    plain, filmed = RunFolder(plain), RunFolder(filmed)
    assert plain.read_info()["last_eval"] == filmed.read_info()["last_eval"]
    for name, weights in plain.load_model("latest")["weights"].items():
        assert weights.equal(filmed.load_model("latest")["weights"][name])


def test_a_signal_during_a_recording_stops_the_run_and_leaves_no_part_of_it():
    arguments = [*LAMP, *BRIEF, *RECORDED, "env.kwargs.fault=signal", "run_dir=run"]
    assert exit_status(["train", *arguments]) == 128 + signal.SIGTERM
    assert RunFolder("run").read_info()["steps"] == 4
    assert not list(Path("run/videos").iterdir())


@pytest.mark.slow
def test_failures_name_their_cause_and_keep_the_last_video(capsys):
    lamp = str(graphher_cli.train([*LAMP, *BRIEF]))
    blind = str(graphher_cli.train(["env=gym", "env.id=VideoBlind-v0", *BRIEF]))
    Path("out").mkdir()
    Path("out/a.mp4").write_text("the last video")
    for arguments, status, message in [
        ([lamp, "out=out/a.avi"], 2, "ends in .mp4 or .gif"),
        ([lamp, "episodes=0"], 2, "episodes=0"),
        ([lamp, f"episodes={10**12}"], 2, "episodes=1"),
        ([blind, "out=out/a.mp4"], 2, "render_mode argument"),
        ([lamp, "out=out/a.mp4", "env.kwargs.fault=blank"], 2, "render() gave None"),
        ([lamp, "out=out/a.mp4", "env.kwargs.fault=crash"], 1, "OSError: the bulb blew"),
    ]:
        assert exit_status(["video", *arguments]) == status
        assert message in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == ["the last video"]
