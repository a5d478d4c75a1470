"""TensorBoard."""

from collections.abc import Mapping
from pathlib import Path


class TensorBoardLogger:
    def __init__(self, folder: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        directory = folder / "tensorboard"
        resumed = directory.exists()
        self.logged_step: float = resumed_step if resumed else -1
        # Purging hides what a killed run wrote after its last checkpoint.
        self._writer = SummaryWriter(str(directory), purge_step=resumed_step + 1 if resumed else None)

    def write(self, row: Mapping[str, float]) -> None:
        for key, value in row.items():
            if key != "step":
                self._writer.add_scalar(key, value, int(row["step"]))
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()
