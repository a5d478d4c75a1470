# @package _global_
# Bit flipping with 20 bits.
tuning: bit_flip_her_dqn_mlp
total_steps: 10_000
pass_mark: {success_rate: 0.95}
eval: {episodes: 100}
policy: {net_arch: [256]}
