"""Publication figures, drawn from run records and cached artifacts."""
