"""Schedules a sweep's runs, launches them and records their results. Only worker processes import torch."""
