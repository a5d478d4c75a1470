# @package _global_
# Starting values for any task with a scene, which fills in the relay's columns and `buffer.priority_cap`.
tuning: scene/any
algo: {n_steps: 2}
buffer: {priority_share: 0.5, priority_cap: auto, relay: {}}
