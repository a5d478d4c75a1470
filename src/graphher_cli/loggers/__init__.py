"""TensorBoard and W&B."""
