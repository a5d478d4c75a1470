"""The files of a run's folder, and finding such folders."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self

from graphher_cli.config.yaml_files import dump_yaml, read_yaml
from graphher_cli.errors import UsageError
from graphher_cli.runs import FORMAT_VERSION, STATUSES, logs
from graphher_cli.runs.files import lock_owner, locked, replacing, replacing_path, to_json, write_text
from graphher_cli.runs.migrations import stamped, upgrade, upgrade_with_config
from graphher_cli.runs.tree import Damaged, load_tree, save_tree

MODELS = ("best", "latest")
DEMONSTRATIONS = "demonstrations.npz"
ERROR_LOG = "error.log"
LOGS = (logs.EPISODES, logs.METRICS)


class RunFolder:
    """Reads and writes one run. No file in it names the folder's own path, so the folder can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.info_path = self.path / "run.json"
        self.config_path = self.path / "config.yaml"
        self._checkpoints = self.path / "checkpoints"
        # It is there from the start until the first checkpoint, and so tells a young run from one that has lost files.
        self._unsaved_mark = self._checkpoints / ".none-yet"

    @classmethod
    def create(cls, parent: Path, name: str) -> Self:
        """Makes a new folder in `parent`. If `name` is taken, a number is added to it."""
        for attempt in itertools.count():
            path = parent / (f"{name}_{attempt}" if attempt else name)
            try:
                path.mkdir(parents=True)
                break
            except OSError as error:
                if not os.path.lexists(path):  # "File exists" may also mean a broken link further up.
                    raise UsageError(f"Cannot create '{path}' ({error}). Set run_dir.") from None
        return cls(path)

    def is_run(self) -> bool:
        """Whether the folder has a run.json, which a run writes just before its first step."""
        return self.info_path.is_file()

    def is_free(self) -> bool:
        """Whether a new run may start in a folder that is no run.

        It must be new, hold only what launchers leave, or belong to a run that died before it wrote run.json.
        """
        if not self.path.is_dir():
            return not self.path.exists()
        if self._unsaved_mark.exists():
            return not self._has_progress()
        return all(is_left_by_launcher(entry) or _is_our_lock(entry) for entry in self.path.iterdir())

    def _has_progress(self) -> bool:
        """Whether any file shows that training has got beyond step 0."""
        return bool(
            any(any(self.path.glob(pattern)) for pattern in ("models/*.npz", "videos/*.mp4", "checkpoints/step-*"))
            or any(_rows_after(self.path / name, 0) for name in LOGS)
            or (self.is_run() and self.read_info()["steps"])
        )

    def begin(self) -> Path | None:
        """Prepares for training from the newest checkpoint. Call it before anything else is written.

        Training will replace what a killed or failed run wrote after that checkpoint. So that is first copied to a
        new folder under `superseded/`, which is returned.
        """
        if not self.checkpoints():
            self._checkpoints.mkdir(exist_ok=True)
            self._unsaved_mark.touch()
        if not (later := dict(self._written_after(self.checkpoint_step()))):
            return None
        kept = next(path for n in itertools.count(1) if not (path := self.path / "superseded" / str(n)).exists())
        kept.mkdir(parents=True)
        for name, contents in later.items():
            with replacing(kept / name) as file:
                file.write(contents)
        (self.path / ERROR_LOG).unlink(missing_ok=True)
        return kept

    def _written_after(self, step: int) -> Iterator[tuple[str, bytes]]:
        """The name and contents of each file, or part of a log, that a checkpoint at `step` cannot bring back."""
        for name in LOGS:
            if rows := _rows_after(self.path / name, step):
                yield name, rows
        for path in filter(Path.exists, map(self._model_path, MODELS)):
            with suppress(Damaged):
                if load_tree(path)["step"] <= step:
                    continue
            yield path.name, path.read_bytes()
        videos = [path for path in self.path.glob("videos/step-*.mp4") if path > self.video_path(step)]
        for path in (*videos, *self.path.glob(ERROR_LOG)):
            yield path.name, path.read_bytes()

    def locked(self) -> AbstractContextManager[None]:
        """Keeps other processes from training here, and raises `UsageError` if one already does."""
        if self.is_run():
            self.read_info()  # It refuses another program's run.json, before the lock is written beside that.
        return locked(self.path / ".lock", self.path, "Another process is training", "run_dir")

    def read_info(self) -> dict[str, Any]:
        """The contents of run.json. Raises `UsageError` if it is missing, damaged or of a newer format."""
        return stamped(upgrade("info", self._stored_info()))

    def _stored_info(self) -> dict[str, Any]:
        if not self.is_run():
            inner = next((path.parent for path in sorted(self.path.glob("*/run.json"))), None)
            reason = "it has no run.json" if self.path.exists() else "it does not exist"
            fix = f"Did you mean '{inner}'?" if inner else "Give the folder that train printed."
            raise UsageError(f"'{self.path}' is not a run folder: {reason}. {fix}")
        try:
            match info := json.loads(self.info_path.read_bytes()):
                case {"format_version": int(version)} if version > FORMAT_VERSION:
                    problem = f"has format {version}, and this graphher reads up to {FORMAT_VERSION}. Upgrade graphher"
                case {"format_version": int(), "status": status, "steps": _} if status in STATUSES:
                    return dict(info)
                case _:
                    raise ValueError("it needs a format_version, a known status and steps")
        except (OSError, ValueError, RecursionError) as error:
            problem = f"is damaged ({error}). Restore it from a copy"
        raise UsageError(f"'{self.info_path}' {problem}.")

    def write_info(self, info: dict[str, Any]) -> None:
        """Replaces run.json."""
        if self.is_run() and self.has_config() and self._config_format() < FORMAT_VERSION:
            self.write_config(self.read_config())  # Only the old run.json tells the format of an old config.
        text = to_json(stamped(info), indent=2) + "\n"
        try:
            write_text(self.info_path, text)
        except OSError:  # A full disk has no room for a second copy, but the old file's block can be reused.
            with self.info_path.open("r+b") as file:
                file.write(text.encode())
                file.truncate()

    def has_config(self) -> bool:
        """Whether config.yaml has been written."""
        return self.config_path.exists()

    def read_config(self) -> dict[str, Any]:
        """The run's resolved config. Raises `UsageError` if the folder is no readable run."""
        self.read_info()
        return upgrade("config", read_yaml(self.config_path) | {"format_version": self._config_format()})

    def _config_format(self) -> int:
        """The format that config.yaml names in its first line, or else that of run.json."""
        named = re.match(rb"# format (\d+)\b", self.config_path.read_bytes())
        return int(named[1] if named else self._stored_info()["format_version"])

    def read_config_text(self) -> str:
        """config.yaml as it is written."""
        return self.config_path.read_text("utf-8")

    def write_config(self, config: dict[str, Any]) -> None:
        """Replaces config.yaml."""
        write_text(self.config_path, f"# format {FORMAT_VERSION}\n{dump_yaml(config)}")

    def read_metrics(self, on_damage: Callable[[str], None] | None = None) -> list[dict[str, float]]:
        """A row for each logging interval. See `logs.read_log` for what damage does."""
        return logs.read_log(self.path / logs.METRICS, self.read_info()["status"] == "finished", on_damage)

    def read_episodes(self, on_damage: Callable[[str], None] | None = None) -> list[dict[str, float]]:
        """A row for each training episode. See `logs.read_log` for what damage does."""
        return logs.read_log(self.path / logs.EPISODES, self.read_info()["status"] == "finished", on_damage)

    def write_error(self, traceback: str) -> Path:
        """Keeps a failure's traceback in error.log, and returns that file's path."""
        write_text(path := self.path / ERROR_LOG, traceback)
        return path

    def video_path(self, step: float) -> Path:
        """Where the video of the evaluation at `step` is kept."""
        return self.path / "videos" / f"step-{int(step):012d}.mp4"

    def new_video(self, step: float) -> AbstractContextManager[Path]:
        """Gives a path to record to, which becomes `video_path(step)` if the block ends without an error."""
        self.video_path(step).parent.mkdir(exist_ok=True)
        return replacing_path(self.video_path(step), stem="video")

    def _model_path(self, which: str) -> Path:
        return self.path / "models" / f"{which}.npz"

    def save_model(self, which: str, model: dict[str, Any]) -> None:
        """Replaces the "best" or "latest" model."""
        self._model_path(which).parent.mkdir(exist_ok=True)
        save_tree(self._model_path(which), stamped(model))

    def load_model(self, which: str = "best") -> dict[str, Any]:
        """The "best" or "latest" model. For a run that was never evaluated, the latest is also the best."""
        evaluated = self.read_info().get("best_eval")
        if which not in MODELS:
            raise UsageError(f"model must be best or latest, not {which!r}.")
        path = self._model_path(which)
        if which == "best" and not path.exists():
            if evaluated:
                raise UsageError(
                    f"'{path}' is missing. graphher resume writes it again from the checkpoint, or take the "
                    "latest model with model=latest."
                )
            path = self._model_path("latest")
        if not path.exists():
            raise UsageError(f"'{self.path}' has no saved model yet. Continue it with graphher resume.")
        try:
            return stamped(upgrade("model", load_tree(path)))
        except Damaged as error:
            raise UsageError(
                f"'{path}' is damaged ({error}). graphher resume writes it again from the checkpoint."
            ) from None

    def save_demonstrations(self, state: dict[str, Any]) -> None:
        """Keeps the run's own copy of its demonstrations, so that it can go on without their dataset."""
        save_tree(self.path / DEMONSTRATIONS, stamped(state))

    def load_demonstrations(self) -> dict[str, Any]:
        """What `save_demonstrations` kept."""
        try:
            state = load_tree(self.path / DEMONSTRATIONS)
        except Damaged as error:
            raise UsageError(
                f"'{self.path / DEMONSTRATIONS}' is missing or damaged ({error}), so the run cannot go on. Restore it "
                "from a copy, or start another run from its weights with init_from."
            ) from None
        upgrade_with_config("demonstrations", state, self.read_config).pop("config", None)
        return state

    def checkpoints(self) -> list[Path]:
        """The checkpoint files, newest first."""
        return sorted(self._checkpoints.glob(f"step-{'[0-9]' * 12}.npz"), reverse=True)

    def checkpoint_step(self) -> int:
        """The step that the run would go on from."""
        return next((int(path.stem.removeprefix("step-")) for path in self.checkpoints()), 0)

    def save_checkpoint(self, step: int, state: dict[str, Any], keep: int) -> None:
        """Writes a checkpoint, then deletes all but the newest `keep`."""
        self._checkpoints.mkdir(exist_ok=True)
        for half_written in self._checkpoints.glob(".*.partial"):
            half_written.unlink()
        save_tree(self._checkpoints / f"step-{step:012d}.npz", stamped(state))
        self._unsaved_mark.unlink(missing_ok=True)
        for stale in self.checkpoints()[keep:]:
            stale.unlink()

    def load_checkpoint(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """The newest whole checkpoint, or None if none was ever written. Damaged newer ones are renamed."""
        damaged = []
        for path in self.checkpoints():
            try:
                state: dict[str, Any] = load_tree(path)
            except Damaged as error:
                warn(f"Checkpoint {path.name} is damaged ({error}); trying the one before.")
                damaged.append(path)
                continue
            for newer in damaged:
                newer.replace(newer.with_suffix(".damaged"))
            return upgrade_with_config("checkpoint", state, self.read_config)
        is_young = self._unsaved_mark.exists() and not self._model_path("latest").exists()
        if damaged or (self._has_progress() and not is_young):
            raise UsageError(
                f"Every checkpoint in '{self._checkpoints}' is {'damaged' if damaged else 'gone'}, so the run cannot "
                "go on. Restore one from a copy, or start another run from its weights with init_from."
            )
        return None


def is_left_by_launcher(entry: Path) -> bool:
    """Whether a launcher or a scheduler may have put this into a folder before its run started."""
    is_log = entry.suffix in (".log", ".out", ".err") and entry.name != ERROR_LOG
    return is_log or entry.name in (".hydra", ".submitit")


def _is_our_lock(entry: Path) -> bool:
    return entry.name == ".lock" and entry.is_file() and (not entry.stat().st_size or lock_owner(entry) is not None)


def _rows_after(log: Path, step: int) -> bytes:
    """A log's header and its rows after `step`, or nothing if there are none."""
    header, *lines = (log.read_bytes() if log.is_file() else b"").splitlines(keepends=True) or [b""]
    later = [line for line in lines if (first := line.partition(b",")[0]).isdigit() and int(first) > step]
    return b"".join([header, *later]) if later else b""


def find_runs(directory: Path) -> Iterator[Path]:
    """Every run's folder at any depth under `directory`, in order of name. Links are followed."""
    visited: set[Path] = set()
    for name, children, files in os.walk(directory, followlinks=True):
        if (real := Path(name).resolve()) in visited:  # links can form a loop
            children.clear()
            continue
        visited.add(real)
        children.sort()
        if "run.json" in files:
            yield Path(name)


def source_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """The config of the run that `init_from` names. If that is no run, loading its weights says so later."""
    run = config.get("init_from")
    return RunFolder(run).read_config() if isinstance(run, str) and RunFolder(run).is_run() else None
