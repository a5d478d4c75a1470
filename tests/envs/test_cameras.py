import gc

import numpy as np
import pytest
from tiny_runs import train

from graphher_cli.envs import gl
from graphher_cli.envs.factory import make_env

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)


def camera(env_id):
    env = make_env(env_id, {"render_mode": "rgb_array", "width": 32, "height": 32})
    env.reset(seed=0)
    return env


@pytest.mark.gl
def test_another_env_that_draws_and_closes_leaves_the_picture_alone():
    with camera("Reacher-v5") as env:
        picture = env.render()
        with camera("Hopper-v5") as other:
            assert picture.std() > 10 and not np.array_equal(other.render(), picture)
            assert np.array_equal(env.render(), picture)
        assert np.array_equal(env.render(), picture)
        del other
        gc.collect()
        assert np.array_equal(env.render(), picture)


def test_a_camera_without_gl_names_the_packages(monkeypatch, capsys):
    monkeypatch.setattr(gl, "works", lambda backend: False)
    wrapper = "env.wrappers=[{_target_:gymnasium.wrappers.AddRenderObservation}]"
    assert train("run", ["env.id=Reacher-v5", "env.kwargs.render_mode=rgb_array", wrapper]) == 2
    assert "apt-get install libegl1" in capsys.readouterr().err
