# @package _global_
# A run with offline.updates. It goes on online only if total_steps is given, and then from its policy's first step.
total_steps: 0
pass_mark: null
algo: {learning_starts: 0}
demos: {share: 0.5}
