# A convolutional encoder for images, and an MLP on its features and on any vectors.
name: cnn
component: {alias: CnnPolicy, reads_images: true}
net_arch: [128, 128]
