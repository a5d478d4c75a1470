"""A run's folder, which is its only database. Other packages read and write it through this one.

Only `runs.tree` imports torch, and only `runs.journal` Gymnasium, so that reports and sweeps start quickly.
"""

FORMAT_VERSION = 2
STATUSES = ("finished", "running", "interrupted", "failed")
