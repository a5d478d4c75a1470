# Weights & Biases; offline if there is no key.
wandb:
  project: graphher
  entity: null
  group: null
  name: null
  tags: null
  mode: null
