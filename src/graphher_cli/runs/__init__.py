"""A run's folder, which is its only database. Other packages read and write it through this one."""

FORMAT_VERSION = 2
STATUSES = ("finished", "running", "interrupted", "failed")
