# @package _global_
# Off-policy replay without hindsight, flat or graph.
buffer:
  name: replay
pipeline:
  input:
    normalise: {}
