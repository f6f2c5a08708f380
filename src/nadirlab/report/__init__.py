"""Builds a study's tables, verdicts, figures and HTML report from its run records. Nothing here imports torch."""
