import os
import subprocess
import sys
from pathlib import Path

import pytest

from graphher_cli.cli.completion import complete
from graphher_cli.cli.help import COMMANDS
from graphher_cli.cli.main import exit_status


def offers(line):
    return complete(f"graphher {line}")[1]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tr", ["train "]),
        ("help vi", ["video "]),
        ("list env al", ["algo "]),
        ("train buf", ["buffer.", "buffer="]),
        ("train buffer=h", ["buffer=her "]),
        ("check env=fetch_p", ["env=fetch_pick_and_place ", "env=fetch_push "]),
        ("train -m buffer=her,rol", ["buffer=her,rollout"]),
        ("train logger=[csv,ten", ["logger=[csv,tensorboard"]),
        ("train logger.wandb.p", ["logger.wandb.project="]),
        ("train eval.vi", ["eval.video="]),
        ("train eval.video=", ["eval.video=false ", "eval.video=true "]),
        ("train policy.layer=g", ["policy.layer=gatv2 ", "policy.layer=gine "]),
        ("train env=bit_flip +env.kwargs.", ["+env.kwargs.n_bits="]),
        ("train algo=ppo algo.cl", ["algo.clip_range="]),
        ("train algo=td3 algo.cl", []),
        ("train algo=td3 algo.ga", ["algo.gamma="]),  # from the file that it extends
        ("train buffer=her buffer.n_s", ["buffer.n_sampled_goal="]),
        ("train hydra/launcher=j", ["hydra/launcher=joblib "]),
        ("train --m", ["--multirun "]),
        ("train --cfg j", ["job "]),
        ("eval run --j", ["--json "]),
        ("export run ", ["bare=", "model=", "out=", "task="]),
        ("video 'a run' model=l", ["model=latest "]),
        ("report runs th", ["threshold="]),
        # Nothing, so that bash completes file names.
        ("video ", []),
        ("video run out=", []),
        ("train --config-dir ", []),
        ("train run_dir='a b", []),
        ("nonsense ", []),
    ],
)
def test_offers(line, expected):
    assert offers(line) == expected


def test_a_run_offers_the_keys_that_the_command_may_change():
    Path("a run").mkdir()
    Path("a run/run.json").write_text('{"format_version": 1, "status": "finished", "steps": 1}')
    Path("a run/config.yaml").write_text("seed: 0\ncheckpoint: {keep: 2}\nenv: {kwargs: {size: 3}, max_nodes: 4}")
    assert offers(r"eval a\ run env.kwargs.") == ["env.kwargs.size="]
    assert offers("resume 'a run' ") == ["checkpoint.", "env.", "logger=", "total_steps="]
    assert offers("resume 'a run' env.") == ["env.max_nodes="]
    assert offers("resume no_run ") == ["logger=", "total_steps="]


def test_a_config_dir_adds_its_options_even_beside_a_broken_file():
    Path("mine/env").mkdir(parents=True)
    Path("mine/env/my_maze.yaml").write_text("kwargs: {walls: 3}")
    Path("mine/env/my_mistake.yaml").write_text("kwargs: {")
    assert offers("train --config-dir mine env=my_") == ["env=my_maze ", "env=my_mistake "]
    assert offers("train --config-dir=mine env.kwargs.w") == ["env.kwargs.walls="]


def test_bash_gets_the_part_after_the_equals_sign():
    script = """
        eval "$(graphher completion bash)"
        COMP_LINE="graphher train env=cart seed=1" COMP_POINT=23
        _graphher graphher cart =
        printf '<%s>' "${COMPREPLY[@]}"
        complete -p graphher
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    found = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert found == "<cartpole >complete -o default -o nospace -F _graphher graphher\n"


def test_completing_imports_nothing_heavy():
    code = (
        "import sys; from graphher_cli.cli.main import dispatch;"
        "dispatch(['completion', 'bash', 'graphher train algo.gam', '8']);"
        "dispatch(['completion', 'bash', 'graphher resume run total', '5']);"
        "print({'torch', 'numpy', 'gymnasium', 'hydra'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "algo.gamma=\ntotal_steps=\nset()\n"


def test_another_shell_is_refused(capsys):
    assert exit_status(["completion", "fish"]) == 2
    assert "graphher completion bash" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_offered_and_has_examples(command, capsys):
    assert f"{command} " in offers("")
    assert exit_status([command, "--help"]) == 0
    assert f"examples:\n  graphher {command}" in capsys.readouterr().out
