# @package _global_
# On-policy rollouts, for PPO and A2C.
buffer:
  name: rollout
  component: {target: null, policies: [mlp, cnn], on_policy: true}
pipeline:
  input:
    normalise: {}
