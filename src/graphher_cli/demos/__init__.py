"""Datasets in Minari's, LeRobot's and OGBench's formats: reading them as demonstrations, and recording them."""

from graphher_cli.demos.writing import write_dataset

__all__ = ["write_dataset"]
