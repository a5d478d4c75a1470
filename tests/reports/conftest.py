import csv
import json

import pytest
import yaml

from graphher_cli.runs import FORMAT_VERSION


@pytest.fixture
def make_run(tmp_path):
    """Writes `tmp_path/runs/<name>`, with a row and an evaluation for each entry of `success`.

    A row is 100 steps, 10 seconds and 10 episodes. Other keywords are config keys.
    """

    def make(name, success=(0.0, 0.5, 1.0), *, status="finished", signal=True, evaluated=True, **config):
        folder = tmp_path / "runs" / name
        folder.mkdir(parents=True)
        record = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "steps": 100 * len(success),
            "train_seconds": 10.0 * len(success),
            "outcomes": {"episodes": 10 * len(success), "success": 10 * sum(success) if signal else None},
            "last_eval": None,
        }
        defaults = {
            "seed": len(list(folder.parent.iterdir())),
            "total_steps": 300,
            "run_dir": str(folder),
            "env": {"name": "bit_flip", "id": "BitFlip-v0", "kwargs": {}},
            "buffer": {"name": "her"},
            "algo": {"name": "dqn"},
        }
        record |= config.pop("record", {})
        (folder / "run.json").write_text(json.dumps(record))
        (folder / "config.yaml").write_text(yaml.safe_dump(defaults | config))
        header = ["eval/return", "step", "time/train_seconds", "result/episodes", "result/success"]
        header += ["result/failed", "result/truncated", "result/terminated", "result/return"]
        with (folder / "metrics.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*header, "eval/success_rate"])
            for row, rate in enumerate(success, 1):
                counts = [10 * rate, 10 - 10 * rate] if signal else ["", ""]
                scores = [rate - 1 if evaluated else "", rate if evaluated and signal else ""]
                writer.writerow([scores[0], 100 * row, 10 * row, 10, *counts, 7, 3, rate - 2, scores[1]])
        return folder

    return make


@pytest.fixture
def root(tmp_path):
    return tmp_path / "runs"
