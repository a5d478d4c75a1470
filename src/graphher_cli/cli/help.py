"""The text of `--help`, and `graphher list`."""

from typing import NamedTuple

from graphher_cli.errors import UsageError, suggest


class Help(NamedTuple):
    """The help of one command. Tab completion also reads `usage`, for the keys and flags in square brackets."""

    usage: str
    purpose: str
    details: str
    examples: tuple[str, ...]


COMMANDS = {
    "train": Help(
        "[overrides] [-m] [--config-dir DIR] [--config-name NAME] [--cfg job]",
        "Train one run or, with -m, a sweep.",
        "env and buffer are enough; algo and policy follow from them. `graphher list` shows each group's\n"
        "options, and --cfg job prints every key. The same command on the same run_dir continues that run.",
        (
            "env=fetch_reach buffer=her",
            "env=gym env.id=my_module:MyEnv-v0 +env.kwargs.size=8 buffer=her",
            "env=pendulum buffer=replay algo.gamma=0.98 logger=[tensorboard,wandb]",
            "-m env=fetch_reach buffer=rollout,graph,her seed=0,1,2",
        ),
    ),
    "resume": Help(
        "RUN [total_steps=N]",
        "Continue a run from its last checkpoint.",
        "Only total_steps, offline.updates, env.max_nodes, env.max_edges, device, logger, eval.workers and\n"
        "checkpoint.* may change.",
        ("runs/push", "runs/push total_steps=100000"),
    ),
    "eval": Help(
        "RUN [episodes=N] [seed=N] [task=NAME] [model=best|latest] [deterministic=false] [env.kwargs.X=...] "
        "[--json] [--render]",
        "Evaluate a run, also on a changed env.",
        "Plays 100 episodes. deterministic=false samples the actions, and --render shows a window.",
        ("runs/push", "runs/springs env.kwargs.n_nodes=50 episodes=20 --json"),
    ),
    "check": Help(
        "[overrides] [--cfg job]",
        "Check a config and its env, without training.",
        "Takes train's arguments, plays a few random episodes and prints what it found. With --cfg job it\n"
        "prints the config instead, with the scene that it found.",
        ("env=gym env.id=my_module:MyEnv-v0 buffer=her",),
    ),
    "list": Help("[GROUP...]", "Show each config group's options.", "", ("", "env buffer")),
    "report": Help(
        "DIR... [out=DIR] [threshold=0.9] [title=TEXT] [labels=FILE]",
        "Make tables and figures from runs or sweeps.",
        "Writes report.html, summary.csv, summary.tex and figures into out (by default ./report). title heads\n"
        "the page. labels is a YAML file that maps the names of envs and groups, as the table prints them, to yours.",
        ("runs/", "sweep_a sweep_b out=paper threshold=0.95"),
    ),
    "video": Help(
        "RUN [out=FILE] [episodes=N] [seed=N] [fps=N] [task=NAME] [model=best|latest] [env.kwargs.X=...]",
        "Record a run's policy as an MP4 or a GIF.",
        "Plays 3 episodes, shows each one's outcome, and writes out (by default RUN/video.mp4). It needs no\n"
        "display. To record during training, for TensorBoard and W&B too, train with eval.video=true.",
        ("runs/push", "runs/springs out=springs.gif episodes=1 env.kwargs.n_nodes=20"),
    ),
    "record": Help(
        "RUN out=DIR [format=minari|lerobot] [episodes=N] [noise=X] [seed=N] [task=NAME] [model=best|latest] "
        "[env.kwargs.X=...]",
        "Write a run's episodes as a Minari or LeRobot dataset.",
        "Plays 100 episodes. noise is a standard deviation for continuous actions, on a scale of -1 to 1, and\n"
        "the chance of a random action for discrete ones. Another run learns from them with demos.source=DIR.\n"
        "Needs: pip install '.[demos]'",
        ("runs/push out=push_demos", "runs/springs out=springs_demos episodes=20 noise=0.1"),
    ),
    "export": Help(
        "RUN [out=FILE] [task=NAME] [model=best|latest] [bare=true|false]",
        "Write a run's policy, with its pipelines, as ONNX.",
        "The file (by default RUN/policy.onnx) takes the env's own observation and gives its deterministic\n"
        "action. With bare=false it takes the goals of env.goal as inputs instead. It is compared with predict\n"
        "under onnxruntime first. Needs: pip install '.[export]'",
        ("runs/push", "runs/springs out=springs.onnx model=latest"),
    ),
    "completion": Help(
        "bash",
        "Print the script for Tab completion in bash.",
        'To complete commands, groups, options and keys in this shell: eval "$(graphher completion bash)"',
        ("bash", "bash >> ~/.bashrc"),
    ),
}


def overview() -> str:
    """The text of `graphher --help`."""
    commands = "\n".join(f"  {name:<12}{entry.purpose}" for name, entry in COMMANDS.items())
    return (
        "graphher: goal-conditioned and graph reinforcement learning on Stable-Baselines3\n\n"
        f"usage: graphher COMMAND [arguments]\n\n{commands}\n\n"
        "Start with: graphher train env=fetch_reach buffer=her\nFor examples: graphher COMMAND --help"
    )


def command_help(name: str) -> str:
    """The text of `graphher NAME --help`."""
    entry = COMMANDS[name]
    examples = "\n".join(f"  graphher {name} {example}".rstrip() for example in entry.examples)
    parts = (f"usage: graphher {name} {entry.usage}", entry.purpose, entry.details, f"examples:\n{examples}")
    return "\n\n".join(part for part in parts if part)


def list_options(arguments: list[str]) -> None:
    """Prints the options of the named groups, or of all groups."""
    from graphher_cli.config.capabilities import GROUPS, descriptions

    for group in arguments:
        if group not in GROUPS:
            raise UsageError(f"Unknown group '{group}'. {suggest(group, GROUPS)}")
    for group in arguments or GROUPS:
        print(f"{group}:")
        for name, description in descriptions(group).items():
            print(f"  {name:<22}{description}")
