"""The Lightning module, and the jobs and sweeps that run it."""
