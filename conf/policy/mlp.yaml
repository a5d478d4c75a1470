# A multi-layer perceptron.
name: mlp
component: {alias: MultiInputPolicy}
net_arch: [128, 128]
