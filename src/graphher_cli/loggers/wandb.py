"""Sends a run's metrics, config and videos to Weights & Biases (W&B).

Each process that trains a run adds one stretch to it: a folder under `wandb/` that W&B's client writes.
"""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from graphher_cli.config.settings import WandbSettings
from graphher_cli.errors import UsageError
from graphher_cli.loggers.base import StepMarker
from graphher_cli.runs.files import write_text
from graphher_cli.runs.folder import RunFolder

CONNECT_SECONDS = 30
FINISH_SECONDS = 20  # Well within the time that schedulers allow between their warning and the kill.


def check_options(options: WandbSettings) -> None:
    """Refuses a project or tags that W&B's client would reject once training has started. It contacts no server."""
    import wandb

    for key, setting in (("project", "project"), ("tags", "run_tags")):
        try:
            wandb.Settings(**{setting: getattr(options, key)})
        except (wandb.Error, ValidationError) as error:
            reason = error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else error
            raise UsageError(f"W&B does not accept logger.wandb.{key}. {reason}") from None


@contextlib.contextmanager
def disabled_run(folder: str) -> Iterator[None]:
    """Within the block, `wandb.run` is a run that records nothing, unless the user has one open."""
    import wandb

    with contextlib.ExitStack() as stack:
        if wandb.run is None:
            stack.callback(wandb.init(mode="disabled", dir=folder).finish)  # Its own `__exit__` would leave it there.
        yield


def _has_credentials() -> bool:
    """Whether the client knows a key. It neither prompts nor contacts the server."""
    import wandb

    client = wandb.setup().settings
    before = client.mode, client.silent
    client.mode, client.silent = "online", True  # `login` looks for no key after `wandb offline`.
    try:
        return wandb.run is not None or wandb.login(prompt=False, verify=False)
    finally:
        client.mode, client.silent = before


def _end_service(own_run: Any = None) -> None:
    """Ends the client's service process, unless the user's own W&B runs need it.

    The client would otherwise end it at exit, with a traceback if a scheduler's signal has already killed it.
    """
    import wandb

    if wandb.setup().most_recent_active_run in (None, own_run):
        with contextlib.suppress(Exception, SystemExit):
            wandb.teardown()


class WandbLogger:
    """Starts or continues the W&B run `run_id`. `options` are arguments of `wandb.init`, where None sets nothing.

    The client's own settings give the key, the host and the mode. With no key or no server it logs offline, and it
    never prompts. The run becomes `wandb.run`, for callbacks, unless the user has one open already.

    W&B counts its own steps, which only ever rise. They equal ours until a callback logs more often than the envs step,
    so our values are plotted against the value "step".
    """

    def __init__(
        self,
        folder: Path,
        run_id: str,
        config: dict[str, Any],
        options: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        self._folder = RunFolder(folder)
        self._say = say
        given = {key: value for key, value in options.items() if value is not None}
        self._run = self._start({"id": run_id, "dir": folder, "config": config, "name": folder.resolve().name} | given)
        if self._run.offline:
            say(f"W&B logs offline. To upload: wandb sync {shlex.quote(str(folder))}/wandb/offline-run-*")
        self._defined = {"step"}
        # W&B cannot delete rows, so the steps that a resumed run repeats are not sent again. The server knows best how
        # far it has got, except about offline stretches. For those a marker is kept. It moves only on closing, because
        # a kill loses what the client has buffered.
        self._marker = StepMarker(folder / "wandb")
        self._own_marker = StepMarker(folder / "wandb", "next_wandb_step")
        held = dict(self._run.summary) if self._run.resumed else {"step": -1}
        self.logged_step: float = held.get("step", self._marker.read())
        self._first_own_step = int(held.get("_step", -1)) + 1
        if any(folder.glob("wandb/offline-run-*")):
            self.logged_step = max(self.logged_step, self._marker.read())
            self._first_own_step = max(self._first_own_step, int(self._own_marker.read()))
        if self._run.offline and self._first_own_step:
            # A callback's rows would count from 0 again, and the stretches would collide once they are synced.
            self._run.log({}, step=self._first_own_step, commit=False)
        self._stretch = Path(self._run.dir).parent
        self._open_stretch = folder / "wandb" / "open_stretch"
        self._set_killed_stretch_aside()
        write_text(self._open_stretch, self._stretch.name)

    def _start(self, arguments: dict[str, Any]) -> Any:
        """Calls `wandb.init` in the mode that was asked for, or offline if that cannot work."""
        import wandb

        client = wandb.setup().settings
        settings = wandb.Settings(
            silent=True,
            console="off",
            reinit="create_new" if wandb.run else "default",
            init_timeout=CONNECT_SECONDS,
            finish_timeout=client.finish_timeout or FINISH_SECONDS,
            finish_timeout_raises=True,
        )
        if arguments.get("mode", client.mode) in ("offline", "dryrun", "disabled"):
            return wandb.init(settings=settings, **arguments)
        try:
            if _has_credentials():
                return wandb.init(settings=settings, resume="allow", **arguments)
            self._say("W&B has no API key (run `wandb login`).")
        except wandb.Error as error:
            self._say(f"W&B could not connect ({error}).")
            _end_service()  # The client keeps the id of a run that failed to start, and would call it in use.
        arguments["mode"] = "offline"
        return wandb.init(settings=settings, **arguments)

    def _set_killed_stretch_aside(self) -> None:
        """Hides a killed offline stretch from `wandb sync`. Its file may end anywhere, so its rows are logged again."""
        name = self._open_stretch.read_text() if self._open_stretch.exists() else ""
        for stretch in self._open_stretch.parent.glob("offline-run-*"):
            if stretch.name == name and not stretch.samefile(self._stretch):
                stretch.rename(stretch.with_name(f"killed-{name}"))

    def _next_own_step(self) -> int:
        """The lowest of W&B's own steps that is still free. A resumed run reports 0 until it has logged."""
        return max(int(self._run.step), self._first_own_step)

    def write(self, row: Mapping[str, float]) -> None:
        """Logs a row's values, with the video of that step's evaluation if there is one."""
        import wandb

        values: dict[str, Any] = dict(row)
        if (video := self._folder.video_path(row["step"])).exists():
            values["eval/video"] = wandb.Video(str(video), format="mp4")
        for key in values.keys() - self._defined:
            self._run.define_metric(key, step_metric="step")
            self._defined.add(key)
        self._run.log(values, step=max(int(row["step"]), self._next_own_step()), commit=True)
        self.logged_step = row["step"]

    def close(self, failed: bool) -> None:
        """Finishes the W&B run, and notes how far it has got. It gives up on a server that does not answer."""
        try:
            own_step = self._next_own_step()
            self._run.finish(exit_code=int(failed))
        except TimeoutError:  # The marker stays, so a resumed run sends what the server lacks.
            self._say(f"W&B did not get every row. To upload the rest: wandb sync {shlex.quote(str(self._stretch))}")
        else:
            self._marker.write(self.logged_step)
            self._own_marker.write(own_step)
            self._open_stretch.unlink(missing_ok=True)
        finally:
            _end_service(self._run)
