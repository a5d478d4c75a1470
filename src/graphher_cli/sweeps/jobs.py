"""Checks a sweep's jobs and gives each its folder, before any of them starts."""

import contextlib
import copy
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from graphher_cli.config.choices import SpaceFacts
from graphher_cli.config.composer import Composer
from graphher_cli.config.draft import Draft
from graphher_cli.config.request import Request, normalised
from graphher_cli.config.settings import Settings
from graphher_cli.errors import UsageError
from graphher_cli.runs.folder import RunFolder, find_runs
from graphher_cli.scenes.scene import Scene
from graphher_cli.sweeps.folder import SweepFolder
from graphher_cli.sweeps.isolation import ProcessDied, isolated
from graphher_cli.sweeps.results import Result, stored_settings
from graphher_cli.training.continuing import (
    differences,
    is_done,
    kept_across_upgrade,
    require_continuable,
    require_free,
    settings_for,
)


@dataclass
class Job:
    """One combination of a sweep's overrides."""

    overrides: list[str]
    config: DictConfig  # As Hydra composed it, before the `auto` choices are made.
    values: dict[str, Any]  # The run's own part of that, resolved.
    settings: Settings | None = None  # None if the config was refused.
    folder: Path | None = None
    result: Result | None = None
    facts: SpaceFacts | None = None
    scene: Scene | None = None  # The one that the config declares.

    @cached_property
    def kind(self) -> str:
        """Equal for jobs that differ only by seed."""
        return repr(self.values | {"seed": None})

    def reseeded(self, settings: Settings) -> Settings:
        """The settings of another job of its kind, with this job's seed."""
        return Settings.checked(settings.as_config() | {"seed": self.values["seed"]})

    @property
    def cores(self) -> int:
        """The cores that the job keeps busy. Env workers and the learner take turns, so they share theirs."""
        assert self.settings is not None
        return max(self.settings.threads, self.settings.n_envs if self.settings.workers else 1)


def _identity(settings: Settings) -> dict[str, Any]:
    """The config by which a job finds its run. W&B's group and name come from the folder, so they are left out."""
    config = settings.as_config()
    return config | {"logger": sorted(config["logger"])}


def _reseeded(config: DictConfig, seed: int) -> DictConfig:
    """What Hydra would have composed if the job's override of the seed had had this value."""
    config = copy.deepcopy(config)
    written: Any = OmegaConf.to_container(config.hydra.overrides.task)
    overrides = [f"seed={seed}" if override.startswith("seed=") else override for override in written]
    config.seed, config.hydra.overrides.task = seed, overrides
    naming = config.hydra.job.config.override_dirname
    config.hydra.job.override_dirname = get_overrides_dirname(
        OverridesParser.create().parse_overrides(overrides), naming.exclude_keys, naming.item_sep, naming.kv_sep
    )
    return config


class JobPlanner:
    """Turns a sweeper's batches of overrides into jobs.

    `remote` says that the jobs will run on other machines, and `search` that they are the trials of a search.
    """

    def __init__(self, composer: Composer, config: DictConfig, sweep: SweepFolder, remote: bool, search: bool) -> None:
        self._composer = composer
        self._config = config
        self._sweep = sweep
        self._remote = remote
        self._search = search
        self._composed_configs: dict[tuple[str, ...], DictConfig] = {}  # by the overrides other than the seed
        self._drafts: dict[str, Draft] = {}
        self._taken: set[Path] = set()
        self._next_number = 0

    def check(self, batch: Sequence[Sequence[str]]) -> list[Job]:
        """Makes a job of each list of overrides, and judges it without moving an env. A refused one has a result."""
        jobs = [self._composed([normalised(override) for override in overrides]) for overrides in batch]
        for job, verdict in zip(jobs, self._verdicts(jobs, self._accept), strict=True):
            if isinstance(verdict, Result):
                job.result = verdict
            else:
                settings, job.facts, job.scene = verdict
                job.settings = job.reseeded(settings)
        return jobs

    def try_out(self, jobs: list[Job]) -> list[Job]:
        """Inspects the env and tries training for each job that would start a run, and returns those jobs."""
        new = [job for job in jobs if job.result is None and job.folder and not RunFolder(job.folder).is_run()]
        for job, verdict in zip(new, self._verdicts(new, self._try), strict=True):
            job.result = verdict
        return new

    def _verdicts(self, jobs: list[Job], judge: Callable[[Job], Any]) -> list[Any]:
        """What `judge` gives for each job, or a failed result. Jobs that differ only by seed share one call."""

        def verdict(job: Job) -> Any:
            try:
                return judge(job)
            except UsageError as error:
                return Result("failed", str(error))

        kinds = {job.kind: job for job in reversed(jobs)}
        try:
            # This runs in a fork, so that no job inherits what building the envs leaves behind.
            found = kinds and isolated(
                lambda: {kind: verdict(job) for kind, job in kinds.items()}, self._sweep.stopping, kill=True
            )
        except ProcessDied as error:
            raise UsageError(f"The check of the jobs crashed. {error} Try each env with graphher check.") from None
        return [found[job.kind] for job in jobs]

    def _composed(self, overrides: list[str]) -> Job:
        if self._sweep.stopping():
            raise InterruptedError
        with self._composer.errors_explained():
            config = self._hydra_config(overrides)
        plain = self._composer.plain(config)
        if plain.get("run_dir") is not None:
            raise UsageError("run_dir names one run's folder. With -m, set hydra.sweep.dir instead.")
        return Job(overrides, config, plain)

    def _hydra_config(self, overrides: list[str]) -> DictConfig:
        """Composing takes a tenth of a second, so jobs that differ only by seed share one composition."""
        seeds = [override for override in overrides if re.match(r"[+~]*seed\b", override)]
        if len(seeds) != 1 or not (seed := re.fullmatch(r"seed=(0|[1-9][0-9]*)", seeds[0])):
            return self._composer.loader.load_sweep_config(self._config, overrides)
        others = tuple(override for override in overrides if override not in seeds)
        if others not in self._composed_configs:
            self._composed_configs[others] = self._composer.loader.load_sweep_config(self._config, overrides)
        return _reseeded(self._composed_configs[others], int(seed[1]))

    def _draft(self, job: Job) -> Draft:
        # A login node need not have the GPU that the job will get.
        return Draft(self._composer, [*job.overrides, *["device=cpu"] * self._remote])

    def _accept(self, job: Job) -> tuple[Settings, SpaceFacts, Scene | None]:
        from graphher_cli.training.checks import accept
        from graphher_cli.training.inspection import OpenEnv, read_spaces
        from graphher_cli.training.open_goal import with_goal_of_source

        draft = with_goal_of_source(self._draft(job))
        with contextlib.closing(OpenEnv()) as open_env:
            plan = read_spaces(draft, open_env)
            settings, _ = accept(draft, plan, open_env)
        if self._search and not settings.eval.episodes:
            raise UsageError("A search scores trials by their evaluations. Set eval.episodes above 0.")
        return settings.model_copy(update={"device": job.values["device"]}), plan.facts, plan.scene.declared

    def _try(self, job: Job) -> None:
        from graphher_cli.training.checks import check

        with check(self._draft(job)):
            pass

    def _asked_of(self, job: Job, run: Path, stored: Settings) -> Settings:
        """The settings with which a job would continue a run."""
        assert job.facts is not None
        if job.kind not in self._drafts:
            self._drafts[job.kind] = Draft(self._composer, job.overrides)
        folder = RunFolder(run)
        asked = job.reseeded(settings_for(folder, stored, self._drafts[job.kind], job.facts, job.scene))
        return kept_across_upgrade(folder, stored, asked, Request(job.overrides, self._composer.config_dir))

    def place(self, jobs: list[Job]) -> None:
        """Gives each job the folder of the run that it continues, or a new one, and skips those that finished.

        A job whose folder is damaged or taken fails alone, and its folder is left as it is.
        """
        template = OmegaConf.to_container(self._config.hydra.sweep)["subdir"]  # type: ignore[index, call-overload]
        numbered = "job.num" in str(template) or "job.id" in str(template)
        if numbered:
            self._match_runs(jobs)
        for job in jobs:
            if job.settings is None:
                continue
            job.folder = job.folder or self._new_folder(job, numbered)
            folder = RunFolder(job.folder)
            try:
                if not folder.is_run():
                    require_free(folder)
                    continue
                stored = stored_settings(job.folder)
            except UsageError as damage:
                job.result = Result.read(job.folder, "failed", str(damage))
                continue
            job.settings = self._asked_of(job, job.folder, stored)
            require_continuable(folder, stored, job.settings)
            if is_done(folder, stored, job.settings):
                job.result = Result.read(job.folder, "skipped")

    def _match_runs(self, jobs: list[Job]) -> None:
        """Finds each job's run by its settings. Its position shifts when a sweep gains a value or a search goes on."""
        runs = {}
        for run in sorted(set(find_runs(self._sweep.path)) - self._taken):
            try:
                runs[run] = stored_settings(run)
            except UsageError as damage:
                self._match_damaged_run(run, jobs, damage)
        # Exact matches go first, or a sweep over total_steps could swap its runs. In a search only they count,
        # because a trial must not extend another trial's run.
        for exact, job in itertools.product([True] if self._search else [True, False], jobs):
            if job.settings is None or job.folder is not None:
                continue
            for run, stored in runs.items():
                if run not in self._taken and stored.seed == job.settings.seed and self._fits(job, run, stored, exact):
                    job.folder = run
                    self._taken.add(run)
                    break

    def _fits(self, job: Job, run: Path, stored: Settings, exact: bool) -> bool:
        try:
            given = _identity(self._asked_of(job, run, stored))
        except UsageError:  # The run's scene does not suit this job's keys.
            return False
        return _identity(stored) == given if exact else not any(differences(_identity(stored), given))

    def _match_damaged_run(self, run: Path, jobs: list[Job], damage: UsageError) -> None:
        """Finds the job of a run whose settings cannot be read, by the command that started the run."""
        self._taken.add(run)
        with contextlib.suppress(UsageError):
            command = RunFolder(run).read_info().get("command") or []
            for job in jobs:
                if job.folder is None and command[-len(job.overrides) :] == job.overrides:
                    job.folder = run
                    return
        print(
            f"warning: {damage}\nThat run is left as it is. If it was one of these jobs, it starts anew.",
            file=sys.stderr,
        )

    def _new_folder(self, job: Job, numbered: bool) -> Path:
        """Fills in `hydra.sweep.subdir`. If that holds the job's number, the first free number is used."""
        for number in itertools.count(self._next_number):
            with open_dict(job.config), self._composer.errors_explained():
                job.config.hydra.job.num = job.config.hydra.job.id = number
                folder = Path(os.path.normpath(self._sweep.path / str(job.config.hydra.sweep.subdir)))
            if self._sweep.path not in folder.parents or (folder in self._taken and not numbered):
                raise UsageError(
                    f"hydra.sweep.subdir gives '{folder}', but each job needs its own folder inside the sweep's. "
                    "Put ${hydra.job.num} or every swept key in it."
                )
            if not numbered or not (folder in self._taken or RunFolder(folder).is_run()):
                break
        self._taken.add(folder)
        self._next_number = number + 1
        return folder
