"""What is written to config.yaml comes back the same, for `resume` and through Hydra."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from tiny_runs import resume, tiny, trained

from graphher_cli.config.request import Request
from graphher_cli.config.yaml_files import dump_yaml, read_unresolved, read_yaml
from graphher_cli.runs.folder import RunFolder

PARTS = [*"\\${}'\" :#-\n\t\x85\u2028é", "${", "${seed}", "1e6", "1_0", ".5", "null", "on", "2024-01-01", "<<", "="]
TEXT = st.lists(st.sampled_from(PARTS), max_size=6).map("".join)


@given(key=TEXT, text=TEXT)
@example(key="${a}", text="cost ${")
@example(key="1e6", text="C:\\${seed}\\\\${seed} \\")
@example(key="a", text="one\x85two")
@settings(derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck))
def test_text_stays_text(key, text):
    config, path = {"seed": 0, "kwargs": {key: text, "list": [text, 1e-7, 1e22]}}, Path("config.yaml")
    path.write_text(dump_yaml(config), "utf-8")
    assert read_yaml(path) == config
    assert OmegaConf.to_container(OmegaConf.create(read_unresolved(path)), resolve=True) == config


def test_numbers_dates_and_merges_are_read_as_omegaconf_reads_them():
    text = "a: &a {x: [1e6, -1E-3, 1_000, 1.5e3, 1., .5, .5e3, 1e, 0x10, 2024-01-01, no, ~]}\nb: {<<: *a, y: 1}\n"
    Path("mine.yaml").write_text(text)
    assert repr(read_yaml(Path("mine.yaml"))) == repr(OmegaConf.to_container(OmegaConf.create(text)))


def test_a_config_stored_without_escapes_is_read_as_it_stands():
    Path("config.yaml").write_text("notes: ['cost ${', '${seed}']\nseed: 0\n")
    assert read_yaml(Path("config.yaml"))["notes"] == ["cost ${", "${seed}"]


@pytest.mark.slow
def test_a_run_with_such_text_resumes_and_is_repeated_from_its_config():
    texts = ["cost ${", "${seed}"]
    run = trained("run", tiny(), "total_steps=40", r"env.kwargs.options=['cost \${','\${seed}']")
    assert resume(run, "total_steps=50") == 0
    assert RunFolder(run).read_config()["env"]["kwargs"]["options"] == texts
    assert Request.parse(["--config-name", str(run / "config.yaml")]).draft().env.kwargs["options"] == texts
