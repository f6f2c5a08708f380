"""Operations on finished runs: load, evaluate, export, measure latency, and build report artifacts."""
