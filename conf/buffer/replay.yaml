# @package _global_
# Off-policy replay without hindsight, flat or graph.
# On a goal env it takes the tuning and the pipelines of `her`, unless a tuning file names `replay`.
buffer:
  name: replay
  component: {target: graphher_cli.buffers.EpisodeReplayBuffer, policies: [mlp, gnn, cnn]}
pipeline:
  input:
    normalise: {}
