"""Starting a run, or continuing the one that its folder already holds."""

import contextlib
import time
from pathlib import Path
from typing import Any

from graphher_cli.agent import evaluation
from graphher_cli.config.capabilities import AUTO
from graphher_cli.config.draft import Draft
from graphher_cli.config.request import Request
from graphher_cli.config.settings import Settings
from graphher_cli.runs.diagnosis import diagnose
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training import console
from graphher_cli.training.building import LentEnv, build_envs, build_model
from graphher_cli.training.checks import CheckedRun, check
from graphher_cli.training.continuing import (
    is_done,
    kept_across_upgrade,
    require_continuable,
    require_free,
    require_unchanged,
    settings_for,
)
from graphher_cli.training.demonstrations import give_demonstrations, keep_demonstrations
from graphher_cli.training.inspection import OpenEnv, read_spaces
from graphher_cli.training.signals import RunSignals
from graphher_cli.training.status import ending_recorded, new_info
from graphher_cli.training.summary import summary
from graphher_cli.training.task_inspection import share_goal_facts
from graphher_cli.training.trainer import Trainer
from graphher_cli.training.trial_episodes import store_trials


def launch(run: Draft | Settings, command: list[str]) -> RunFolder:
    """Checks, builds and trains a run to its end. `command` is recorded in run.json.

    Raises `UsageError` before anything is written, and `RunFailed` or `RunInterrupted` after that.
    """
    folder = None if run.run_dir is None else RunFolder(run.run_dir)
    with contextlib.closing(OpenEnv()) as open_env:
        if folder is not None and folder.is_run():
            with folder.locked():
                _continue(run, folder, open_env)
            return folder
        if folder is not None:
            require_free(folder)
        with check(run, open_env) as checked:
            settings = checked.settings
            name = f"{time.strftime('%Y%m%d-%H%M%S')}_{settings.buffer.name}_{settings.algo.name}_seed{settings.seed}"
            folder = folder or RunFolder.create(Path("runs", settings.env.name), name)
            with folder.locked():
                require_free(folder)  # Another process may have written to it during the checks.
                info = new_info(command, checked.task.scene_search.steps)
                info["scene_auto"] = isinstance(run, Draft) and run.config.get("scene") == AUTO
                _train(checked, folder, info)
    return folder


def _continue(run: Draft | Settings, folder: RunFolder, open_env: OpenEnv) -> None:
    """Goes on with the run in `folder`. The env does not move unless there is something left to do."""
    stored = Settings.checked(folder.read_config())
    if isinstance(run, Draft):
        plan = read_spaces(run, open_env)
        asked = settings_for(folder, stored, run, plan.facts, plan.scene.declared)
        run = kept_across_upgrade(folder, stored, asked, Request(run.overrides, run.composer.config_dir))
    settings = run.model_copy(update={"run_dir": str(folder.path)})
    require_continuable(folder, stored, settings)
    if is_done(folder, stored, settings):
        console.say("This run has finished. To extend it, give a larger total_steps.")
        return
    if checkpoint := folder.load_checkpoint(console.warn):  # Someone may have edited config.yaml since.
        require_unchanged(folder, Settings.checked(checkpoint["config"]), settings)
    with check(settings, open_env, resuming=bool(checkpoint)) as checked:
        _train(checked, folder, folder.read_info() | {"status": "running", "error": None}, checkpoint)


def _train(
    checked: CheckedRun, folder: RunFolder, info: dict[str, Any], checkpoint: dict[str, Any] | None = None
) -> None:
    settings = checked.settings
    console.say(summary(checked, folder=folder.path))
    info["action_pipeline"] = checked.task.interface.action_pipeline.names
    # The final status is written before anything is closed, since a logger can take long to close.
    with RunSignals() as signals, contextlib.ExitStack() as opened, ending_recorded(folder, info):
        if folder.is_run():  # The status goes first, or a kill here would leave an extended run marked as finished.
            folder.write_info(info)
        keep_demonstrations(checked.demonstrations, folder, info)
        folder.write_config(settings.as_config())
        lent = LentEnv(checked.task.env) if settings.eval.in_training_env and settings.eval.episodes else None
        envs = opened.enter_context(
            contextlib.closing(build_envs(settings, checked.task.interface, checked.task.rule, lent))
        )
        model = build_model(settings, envs, checked.input_pipeline, checked.device, checked.task.env)
        give_demonstrations(model, checked.demonstrations, settings)
        share_goal_facts(model, checked.task_probes)
        task = checked.task
        store_trials(task.scene_search.trials, model, settings, task.env, task.interface, task.rule)
        if checked.initial_weights is not None:
            model.policy.load_state_dict(checked.initial_weights)
        trainer = opened.enter_context(contextlib.closing(Trainer(checked, model, folder, info, checkpoint)))
        if checkpoint is not None:
            checkpoint.clear()  # The run would otherwise hold on to its arrays.
        trainer.run(signals)
    for finding in diagnose(folder):
        console.say(f"hint: {finding}")


def result_line(folder: RunFolder) -> str:
    """The line that `train` and `resume` print for a finished run."""
    info = folder.read_info()
    result = f": {evaluation.describe(info['last_eval'])}" if info["last_eval"] else ""
    steps = f"{info['steps']:,} steps"
    if info.get("offline_updates"):
        steps = f"{info['offline_updates']:,} offline updates and {steps}"
    if info.get("scene_steps"):
        steps += f" (and {info['scene_steps']:,} to look for a scene)"
    if info.get("demo_steps"):
        steps += f", with {info['demo_steps']:,} demonstrated steps,"
    return f"Finished {steps} in {info['train_seconds']:.1f} s of training{result}. Run: {folder.path}"
