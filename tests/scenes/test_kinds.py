"""What follows from a field's kind: its conversion, its mirror image and its turn."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.spatial.transform import Rotation

from graphher_cli.pipelines import Call, build_pipeline
from graphher_cli.scenes.derived import derived_config
from graphher_cli.scenes.scene import Scene

FORMS = {
    "euler": lambda turn: turn.as_euler("xyz"),
    "quaternion": lambda turn: np.roll(turn.as_quat(), 1),
    "matrix": lambda turn: turn.as_matrix().ravel(),
    "cos_sin": lambda turn: turn.as_matrix()[:2, 0],
}
POINTS = np.random.default_rng(0).normal(size=(5, 3))  # the hand, where it was, a tool, the object and the goal


def scene_of(form):
    size = len(FORMS[form](Rotation.identity()))
    return Scene(
        columns=10 + size,
        effector={"position": [0, 1, 2], "actions": [0, 1, 2], "tip": [0, 0, -0.5], "stride": 0.1},
        previous={3: 0, 4: 1, 5: 2},
        points=[[6, 7, 8]],
        joints={"position": [9]},
        object={"rotation": {form: list(range(10, 10 + size))}},
        mirrors={"x": 0},
        anywhere=True,
    )


def through(form, points, yaw, *places):
    """One state behind the scene's pipelines for these places."""
    columns = np.concatenate([*points[:3], [yaw], FORMS[form](Rotation.from_euler("z", yaw))])
    state = {"observation": columns, "achieved_goal": points[3], "desired_goal": points[4]}
    batch = {key: torch.tensor(value)[None].float() for key, value in state.items()}
    space = spaces.Dict({key: spaces.Box(-np.inf, np.inf, value.shape) for key, value in state.items()})
    for place in places:
        pipeline = build_pipeline(derived_config(scene_of(form), graph=False)["pipeline"][place], place)
        space, batch = pipeline.output_space(space), pipeline.forward(batch, Call())
    return {key: value[0].numpy() for key, value in batch.items()}


def test_the_effector_is_its_fingertips_a_previous_frame_is_a_change_and_a_point_is_an_offset():
    hand, earlier, tool, item, _ = POINTS
    tips, seen = np.add(hand, [0, 0, -0.5]), through("quaternion", POINTS, 0.7, "env")["observation"]
    assert seen[:9] == pytest.approx([*tips, *hand - earlier, *tool - tips], abs=1e-6)
    assert seen[14:] == pytest.approx([*item, *item - tips, 0.7], abs=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_the_networks_see_a_turned_world_alike_and_a_turned_object_differently(form):
    seen = through(form, POINTS, 0.7, "env", "input")
    turned = through(form, Rotation.from_euler("z", 2).apply(POINTS), 2.7, "env", "input")
    for key in seen.keys() - {"gripper_yaw"}:
        assert turned[key] == pytest.approx(seen[key], abs=1e-4), key
    assert through(form, POINTS, 1.0, "env", "input")["object_yaw"] != pytest.approx(seen["object_yaw"], abs=0.1)


def test_the_mirror_gives_what_the_mirrored_world_would():
    mirror = derived_config(scene_of("euler"), graph=False)["pipeline"]["learner"]["mirror_x"]
    image = through("euler", POINTS, 0.7, "env")["observation"]
    image[mirror["negate"]["observation"] + mirror["positions"]["observation"]] *= -1
    real = through("euler", POINTS * [-1, 1, 1], -0.7, "env")["observation"]
    assert np.delete(image, 9) == pytest.approx(np.delete(real, 9), abs=1e-6)  # The joint is hidden.


@pytest.mark.parametrize(
    ("stride", "lag", "repeat", "scale"), [(0.01, 3.5, 4, 1), (0.033, 0.6, 1, 1), (1, 0.5, 1, 0.03), (0.003, 0, 8, 1)]
)
def test_the_repeat_and_the_scale_follow_from_the_stride_and_the_lag(stride, lag, repeat, scale):
    scene = Scene(columns=2, way=0.33, effector={"position": [0, 1], "stride": stride, "lag": lag})
    assert scene.action_repeat == repeat
    pipeline = build_pipeline(derived_config(scene, graph=False)["pipeline"].get("action"), "action")
    pipeline.input_space(spaces.Dict(action=spaces.Box(0, 2, (2,))))
    assert pipeline.forward({"action": torch.tensor([[0.0, 2]])}, Call())["action"][0].tolist() == pytest.approx(
        [1 - scale, 1 + scale]
    )
