"""Typed run records, the layout of a study directory, and format migrations. No torch."""
