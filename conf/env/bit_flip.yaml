# Flip bits one at a time to match a target.
name: bit_flip
id: graphher/BitFlip-v0
kwargs:
  n_bits: 20
