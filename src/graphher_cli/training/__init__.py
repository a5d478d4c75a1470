"""Checking, building, training and continuing a run.

`launch.launch` takes a run through its steps: `inspection` and `checks`, `building`, and `trainer.Trainer`.
"""
