"""Trains each tuned preset that has a pass mark, and compares its last evaluation with that mark."""

import argparse
import json
import sys
import tempfile

import graphher_cli
from graphher_cli.config.composer import Composer
from graphher_cli.runs.diagnosis import diagnose
from graphher_cli.runs.folder import RunFolder


def main() -> int:
    composer = Composer()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", help="only the presets of these envs")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    checked = failures = 0
    for preset in composer.options("tuned"):
        env, buffer, algo, policy = preset.rsplit("_", 3)
        if arguments.envs and env not in arguments.envs:
            continue
        overrides = [f"env={env}", f"buffer={buffer}", f"algo={algo}", f"policy={policy}", f"seed={arguments.seed}"]
        if (mark := composer.plain(composer.compose(overrides))["pass_mark"]) is None:
            continue
        with tempfile.TemporaryDirectory() as folder:
            run = graphher_cli.train([*overrides, f"run_dir={folder}"])
            result = json.loads((run / "run.json").read_text())["last_eval"]
            if hints := diagnose(RunFolder(run)):
                failures += 1
                print(f"FAIL {preset} gets a hint: {hints}", flush=True)
        for name, needed in (("success_rate", mark.get("success_rate")), ("return", mark.get("mean_return"))):
            if needed is not None:
                passed = result[name] >= needed
                checked, failures = checked + 1, failures + (not passed)
                print(
                    f"{'pass' if passed else 'FAIL'} {preset}: {name} {result[name]:.3g}, mark {needed:g}", flush=True
                )
    if not checked:
        parser.error("no preset of those envs has a pass mark")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
