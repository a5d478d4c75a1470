"""`--help`, `list`, `check` and `eval`."""

import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from tiny_runs import contents, info, tiny, trained

from graphher_cli.cli.main import exit_status
from graphher_cli.config.capabilities import GROUPS

HELP = """
import sys
from graphher_cli.cli.main import exit_status
assert [exit_status(words) for words in ([], ["--help"], ["train", "--help"], ["list"], ["--version"])] == [0] * 5
assert not {"numpy", "hydra", "pydantic"} & set(sys.modules)
assert exit_status(["train", "sed=1"]) == exit_status(["train", "env=cartpol"]) == 2
assert not {"torch", "gymnasium", "stable_baselines3", "wandb", "matplotlib"} & set(sys.modules)
"""


def test_help_and_slips_of_the_keyboard_import_no_ml_stack():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "usage: graphher COMMAND" in done.stdout and "usage: graphher train" in done.stdout


@pytest.mark.parametrize("group", GROUPS)
def test_list_describes_every_option_in_a_line(group, capsys):
    assert exit_status(["list", group]) == 0
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[1:]]
    assert {f"{name}.yaml" for name, _ in lines} == {
        file.name for file in (files("graphher_cli.conf") / group).iterdir()
    }


def test_check_says_what_it_found_and_writes_nothing(capsys):
    assert exit_status(["check", *tiny("Springs", "her", "td3")]) == 0
    printed = capsys.readouterr().out
    assert "up to 4 nodes" in printed and "2 per node" in printed and "ready to train" in printed
    assert not list(Path().iterdir())


@pytest.fixture(scope="module")
def point(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("point") / "run", tiny())


def evaluated(capsys, run, *arguments):
    capsys.readouterr()
    assert exit_status(["eval", str(run), *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_eval_repeats_the_runs_own_evaluations_and_leaves_it_alone(point, capsys):
    before = contents(point)
    assert evaluated(capsys, point, "episodes=2") == info(point)["best_eval"]
    assert evaluated(capsys, point, "episodes=2", "model=latest", "env.kwargs.chatty=true") == info(point)["last_eval"]
    assert evaluated(capsys, point, "episodes=20", "seed=1") != evaluated(capsys, point, "episodes=20", "seed=2")
    assert exit_status(["eval", str(point), "episodes=3"]) == 0
    assert "over 3 episodes" in capsys.readouterr().out
    assert contents(point) == before


def test_eval_takes_a_larger_graph_than_training_padded_to(capsys):
    overrides = ["env=spring_network", "env.kwargs.n_nodes=3", *tiny("Springs", "her", "ddpg")[2:], "total_steps=60"]
    run = trained("run", overrides)
    result = evaluated(capsys, run, "env.kwargs.n_nodes=50", "env.max_episode_steps=4", "episodes=2")
    assert result["length"] == 4 and result["return"] < -4 * 40  # -1 a step for each node off its goal


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("env.kwargs.size=3", "undo the override"),
        ("env.kwargs.discrete=true", "Undo the override"),
        ("env.kwarg.size=3", "Did you mean 'kwargs'?"),
        ("episode=3", "Did you mean 'episodes'?"),
        ("episodes=0", "episodes=0"),
        ("episodes=1,2", "one value"),
        ("model=last", "'latest'"),
        ("--render", "graphher video"),
    ],
)
def test_eval_refuses_what_cannot_work(point, argument, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert exit_status(["eval", str(point), argument]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "gearbox jammed"), ("exit", "sys.exit()"), ("nan_reward", "NaN")]
)
def test_eval_exits_with_1_if_the_env_fails(fault, cause, point, monkeypatch, capsys):
    monkeypatch.setenv("TOY_FAULT", f"{fault}:3")
    assert exit_status(["eval", str(point), "env.kwargs.faulty=true"]) == 1
    assert cause in capsys.readouterr().err


NOISY = """
import atexit, ctypes, sys, types
from graphher_cli.cli.main import main
from graphher_cli.stdout import print_result

def run(arguments):
    libc = ctypes.CDLL(None)
    print("python")
    libc.puts(b"c")  # C's own buffer holds this until the process exits.
    atexit.register(print, "python-at-exit")
    print_result("result")

sys.modules["graphher_cli.cli.play"] = types.SimpleNamespace(evaluate=run)
main()
"""


def test_stdout_holds_results_alone_whatever_python_or_c_print():
    done = subprocess.run([sys.executable, "-c", NOISY, "eval"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "result\n")
    assert set(done.stderr.split()) == {"python", "c", "python-at-exit"}


@pytest.mark.parametrize("command", [["check"], ["train", "total_steps=20"], ["train", "--cfg", "job"]])
def test_what_an_env_prints_goes_to_stderr(command, capsys):
    assert exit_status([command[0], *tiny(), "env.kwargs.chatty=true", *command[1:]]) == 0
    printed = capsys.readouterr()
    assert printed.out and "Welcome" not in printed.out and "Welcome" in printed.err


def test_the_folder_above_a_run_points_to_it(point, capsys):
    assert exit_status(["eval", str(point.parent)]) == 2
    assert f"Did you mean '{point}'?" in capsys.readouterr().err


@pytest.mark.slow
def test_a_graph_run_imports_neither_torchs_compiler_nor_pyg():
    overrides = ["env=spring_network", "total_steps=60", "algo.learning_starts=50", "eval.episodes=1", "run_dir=run"]
    code = f"import sys, graphher_cli; graphher_cli.train({overrides}); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in imported and not imported & {"torch._dynamo", "torch_geometric", "wandb", "matplotlib"}
