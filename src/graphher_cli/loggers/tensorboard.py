"""Writes a run's metrics, config and videos as TensorBoard event files."""

import io
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from graphher_cli.loggers.base import StepMarker
from graphher_cli.runs.folder import RunFolder
from graphher_cli.video.files import gif_of


class TensorBoardLogger:
    """Logs to `tensorboard/` in the run's `folder`. `last_row` is the step of the last row of its metrics.csv."""

    def __init__(self, folder: Path, last_row: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from torch.utils.tensorboard import SummaryWriter

        directory = folder / "tensorboard"
        self._folder = RunFolder(folder)
        self._marker = StepMarker(directory)
        self.logged_step = min(self._marker.read(), last_row)
        first_step = int(self.logged_step) + 1
        # TensorBoard orders event files by name, and a name holds the time in whole seconds. Two must not share one.
        if any(directory.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        # A START event hides what a killed run wrote from its step on. TensorBoard's plugins ignore the first START
        # of a run, and the earlier files may hold none, so a second one follows the one that `purge_step` writes.
        self._writer = SummaryWriter(str(directory), purge_step=first_step)
        self._events = cast(Any, self._writer.file_writer)
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)
        if self._folder.has_config():
            self._writer.add_text("config", textwrap.indent(self._folder.read_config_text(), "    "), first_step)

    def write(self, row: Mapping[str, float]) -> None:
        """Logs a row's values as scalars, with the video of that step's evaluation if there is one."""
        step = int(row["step"])
        for key, value in row.items():
            if key != "step":
                self._writer.add_scalar(key, value, step)
        if (video := self._folder.video_path(step)).exists():
            self._add_video(video, step)
        self._writer.flush()
        self._marker.write(step)

    def _add_video(self, video: Path, step: int) -> None:
        """TensorBoard plays GIFs among its images. The writer's `add_video` would need moviepy to make one."""
        from PIL import Image
        from tensorboard.compat.proto.summary_pb2 import Summary

        gif = gif_of(video)
        width, height = Image.open(io.BytesIO(gif)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._events.add_summary(Summary(value=[Summary.Value(tag="eval/video", image=image)]), step)

    def close(self, failed: bool) -> None:
        """Closes the event file."""
        self._writer.close()
