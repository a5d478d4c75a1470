# @package _global_
# Step the env in a worker while the networks update (off-policy algorithms).
workers: true
algo: {overlap: true}
