# A multi-layer perceptron.
name: mlp
net_arch: [128, 128]
