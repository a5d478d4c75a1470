import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "scripts" / "soak.py"


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_result():
    """In a process of its own, since forking is unsafe once other tests have started threads."""
    cases = ["rollout", "graph", "replay", "her"]
    done = subprocess.run([sys.executable, SOAK, "--kills", "8", "--seed", "1", *cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    table = re.findall(r"\| (\w+) \| 2 \| [12] \| \d+ \|", done.stdout)
    assert table == cases
