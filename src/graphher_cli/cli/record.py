"""`graphher record`: writes a run's episodes as a Minari dataset."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat

from graphher_cli.cli.run_arguments import parse_run_arguments, with_env_overrides
from graphher_cli.config.sections import Section
from graphher_cli.config.settings import Episodes, Seed
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.stdout import print_result


class RecordOptions(Section):
    """The command's `key=value` options, beside those that change the env."""

    out: str | None = None
    episodes: Episodes = 100
    noise: NonNegativeFloat = 0.0
    seed: Seed | None = None
    model: Literal["best", "latest"] = "best"


def run(arguments: list[str]) -> None:
    """Records the run that the arguments name, and prints how well its episodes went."""
    path, values, _ = parse_run_arguments("record", arguments)
    config = with_env_overrides(RunFolder(path).read_config(), values)
    options = RecordOptions.checked(values)
    if not options.out:
        raise UsageError("record needs a folder for the dataset: graphher record RUN out=DIR")
    from graphher_cli.agent import evaluation
    from graphher_cli.agent.saved_run import SavedRun
    from graphher_cli.demos.recording import record

    saved, out = SavedRun(path, options.model, config), Path(options.out).expanduser()
    outcomes = record(saved, out, options.episodes, options.noise, options.seed)
    print_result(f"Policy of step {saved.step:,}: {evaluation.describe(evaluation.summarise(outcomes))}")
    print_result(f"Dataset of {sum(outcome['length'] for outcome in outcomes):,} steps: {out}")
