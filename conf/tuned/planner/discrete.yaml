# @package _global_
# With waypoints the policy meets only near goals, so it learns those alone. That is easy, and takes few updates.
buffer: {horizon: 60, n_sampled_goal: 50}
algo: {gamma: 0.97, n_steps: 5, gradient_steps: "${updates_per_step:0.2}"}
