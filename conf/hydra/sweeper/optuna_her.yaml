# A search over the settings that matter most to hindsight replay, for any off-policy algorithm.
defaults:
  - optuna
  - _self_

storage: sqlite:///${hydra.sweep.dir}/study.db
study_name: her
n_trials: 40 # more, each time that it is run
n_jobs: 2 # trials handed to the launcher at once
params:
  buffer: her
  algo.learning_rate: tag(log, interval(1e-4, 3e-3))
  algo.gamma: choice(0.9, 0.95, 0.98, 0.99)
  algo.batch_size: choice(128, 256, 512)
  buffer.n_sampled_goal: choice(1, 2, 4, 8)
  buffer.goal_selection_strategy: choice(future, final, episode)
