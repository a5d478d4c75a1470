"""Sizes far above real use are refused before an env or a network is built."""

from pathlib import Path

import pytest

from graphher_cli.cli.main import exit_status
from graphher_cli.config import limits
from graphher_cli.config.yaml_files import dump_yaml, read_yaml
from graphher_cli.errors import UsageError
from graphher_cli.training import inspection

POINT = "env.id=toy_run_envs:Point-v0"


def refusal(capsys, *arguments):
    assert exit_status(["train", *arguments]) == 2
    printed = capsys.readouterr().err
    assert len(printed) < 400
    return printed


def copies(reference):
    """Nine levels, each of which holds the level before it nine times."""
    levels = [f"a{level + 1}: &a{level + 1} [{', '.join([reference % level] * 9)}]" for level in range(9)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.fixture
def no_env(monkeypatch):
    monkeypatch.setattr(inspection, "build_env", lambda *_, **__: pytest.fail("The env was built."))


@pytest.mark.parametrize("key", limits.MAX_SIZES)
def test_a_size_may_reach_its_limit_but_not_pass_it(key):
    limit = limits.MAX_SIZES[key]

    def config(value):
        for name in reversed(key.split(".")):
            value = {name: value}
        return value

    limits.require_within_limits(config(limit))
    for value in (limit + 1, limit * 10.0, str(limit + 1)):
        with pytest.raises(UsageError, match=f"limit of {limit:,}. Lower {key}"):
            limits.require_within_limits(config(value))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("n_envs=1e6", "Lower n_envs"),
        ("algo.batch_size=1e9", "Lower algo.batch_size"),
        ("env.kwargs.x=" + "[" * 40 + "]" * 40, "levels deep"),
    ],
)
def test_an_override_is_refused_before_the_env_is_built(override, message, capsys, no_env):
    assert message in refusal(capsys, override)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("workers=true n_envs=2000", "1,024 with workers=true"),
        ("policy.net_arch={pi:[8],qf:[8,1e9]}", "Lower policy.net_arch"),
        ("algo.n_steps=1e5", "10,000 for replay"),
        ("policy.net_arch=[8192,8192] policy.n_critics=10", "671,088,640 weights"),
    ],
)
def test_limits_that_depend_on_the_choices(overrides, message, capsys):
    assert message in refusal(capsys, POINT, *overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(copies("*a%d"), "line 6: with aliases and interpolations expanded", id="aliases"),
        pytest.param("seed: 1\nx: " + "[" * 200 + "]" * 200, "line 2: this is nested more than 32", id="depth"),
        pytest.param(
            "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)),
            "line 32: this is nested",
            id="depth-by-aliases",
        ),
        pytest.param("env: &env {kwargs: {x: *env}}", "line 1: the alias *env is inside its own", id="self-reference"),
        pytest.param("defaults: [train, mine, _self_]", "'mine.yaml' includes itself", id="recursive-defaults"),
        pytest.param("#" * (limits.MAX_FILE_BYTES + 1), "10,000,000 bytes", id="file-size"),
    ],
)
def test_a_file_is_refused_before_it_is_expanded(text, message, capsys, no_env):
    Path("mine.yaml").write_text(text)
    assert message in refusal(capsys, "--config-name", "mine.yaml")


def test_interpolations_count_as_copies(capsys, no_env):
    Path("mine.yaml").write_text(copies("'${a%d}'"))
    assert "more than 50,000 keys and values" in refusal(capsys, "--config-name", "mine.yaml")


def test_a_config_at_the_limits_can_be_stored_and_read_again(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 500)
    deep = [1]
    for _ in range(limits.MAX_DEPTH - 2):
        deep = [deep]
    config = {"deep": deep, "long": [0] * (limits.MAX_VALUES - limits.MAX_DEPTH - 4)}
    limits.require_within_limits(config)
    Path("config.yaml").write_text(dump_yaml(config))
    assert read_yaml(Path("config.yaml")) == config
    for beyond in ({"deep": [deep]}, config | {"long": [*config["long"], 0]}):
        with pytest.raises(UsageError):
            limits.require_within_limits(beyond)
