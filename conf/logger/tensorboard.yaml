# TensorBoard, under the run's tensorboard/.
tensorboard: {}
