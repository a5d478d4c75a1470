"""The manual's examples run, its links lead somewhere, and its reference is the one that the code gives.

A page's Python blocks and `graphher` commands run in order, from an empty folder. A block that starts with a file's
name is saved as that file. `sh` blocks run as they are, `bash` blocks with training cut short, and `shell` blocks
not at all.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from graphher_cli.cli.main import exit_status

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A command with such a word needs a package that may be missing. It must stand alone, and is a test of its own.
NEEDS = {"panda": pytest.mark.pybullet}


def shortened(words):
    words = [re.sub(r"(?<=n_trials=)\d+|(?<=range\()\d+", "1", word) for word in words]
    return [*words, "total_steps=50", "algo.n_steps=8", "eval.episodes=1"]


def examples(page):
    for language, body in BLOCK.findall(page.read_text("utf-8")):
        if file_name := re.match(r"# ([\w/.-]+\.(?:py|yaml))\n", body):
            yield "file", (file_name[1], body)
        elif language == "python":
            yield "python", body
        elif language in ("sh", "bash"):
            for line in re.findall(r"^(?:scripts/)?graphher (.*)", body.replace("\\\n", " "), re.MULTILINE):
                words = shlex.split(line, comments=True)
                yield "command", shortened(words) if language == "bash" and words[0] == "train" else words


def cases():
    for page in PAGES:
        in_order = []
        for kind, example in examples(page):
            needed = [word for word in NEEDS if kind == "command" and word in " ".join(example)]
            if needed:
                yield pytest.param([(kind, example)], marks=[*map(NEEDS.get, needed)], id=f"{page.name}-{needed[0]}")
            else:
                in_order.append((kind, example))
        if in_order:
            yield pytest.param(in_order, id=page.name)


@pytest.mark.slow
@pytest.mark.parametrize("steps", list(cases()))
def test_examples_run(steps, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    namespace = {"__name__": "example"}
    for kind, example in steps:
        if kind == "file":
            path = Path(example[0])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(example[1], "utf-8")
            sys.modules.pop(path.stem, None)  # Another test may have used the name.
        elif kind == "python":
            exec(compile(example, "<example>", "exec"), namespace)
        else:
            assert exit_status(example) == 0, example


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in readme] == []


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))


def test_the_reference_is_up_to_date(reference):
    assert reference["PAGE"].read_text("utf-8") == reference["page"](), "Run: python scripts/config_reference.py"


def test_every_key_has_a_meaning(reference):
    keys = [key for section in reference["sections"]().values() for key in section]
    assert {"seed", "eval.every", "buffer.relay.share", "algo.gamma", "policy.depth"} <= {key.name for key in keys}
    assert {key.name for key in keys if not key.meaning} == set(), "Give each a description or a `:param` line."
