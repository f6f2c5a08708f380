"""The names of the files in a study directory and in a run directory. docs/results.md describes them."""

CODE_FILE = "code.json"
EXTERNAL_DIRECTORY = "external"

RECORD_FILE = "run.json"
CHECKPOINT_FILE = "model.ckpt"
RESUME_FILE = "resume.ckpt"
EXTEND_FILE = "extend.ckpt"
CURVES_FILE = "curves.csv"
PREDICTIONS_FILE = "predictions.npz"
ANALYSIS_FILE = "analysis.npz"
TRACEBACK_FILE = "error.txt"
TRAINING_IMAGES_FILE = "training_images.hashes"
