# Only curves.csv and the run record.
