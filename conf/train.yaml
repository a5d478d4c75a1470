# The layers of a config. Later entries win, and the command line wins over all.
# docs/configuration.md explains every key.
defaults:
  - settings # Every key's default, from config/settings.py.
  - _self_
  - env: fetch_reach
  - buffer: auto
  - algo: auto
  - policy: auto
  - logger: csv
  - optional tuned/any: ${buffer}_${algo}_${policy}
  - optional tuned/scene: null # Set when a scene is in use and the env has no tuned file.
  - optional tuned/planner: null # Set when a planner is in use.
  - optional tuned: ${env}_${buffer}_${algo}_${policy}
  - optional tuned/offline: null # Set when offline.updates is.
  - experiment: null

seed: 0
total_steps: 100_000
scene: auto
policy: {action: auto}

hydra:
  run:
    dir: .
  output_subdir: null
