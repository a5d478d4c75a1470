from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def stored_envs_importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "fixtures" / "da768c8")
