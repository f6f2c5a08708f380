"""The paragraph of experimental setup. Every statement in it comes from the run records."""

from collections.abc import Iterable, Sequence

from nadirlab.config.schema import RecipeConfig
from nadirlab.report.footnotes import describe_preprocessing
from nadirlab.report.section import BOX_TYPES, Section
from nadirlab.runs.records import FinishedRun

OPTIMIZER_DESCRIPTIONS = {
    "muon": "Muon (with Adam for biases, normalization and narrow layers)",
    "sgd": "Nesterov SGD",
    "adamw": "AdamW",
}
PROTOCOL_DESCRIPTIONS = {
    "coco": "the COCO protocol (101-point interpolation)",
    "yolo": "the YOLO protocol (linear interpolation of the precision–recall curve)",
    "dota": "the DOTA devkit protocol (11-point interpolation)",
}
MAX_LISTED_EXCEPTIONS = 8


def describe_setup(section: Section) -> str:
    """Empty if no run has finished. It describes the training of the first row, and then how the others differ."""
    runs = [run for row in section.evaluated_rows for run in row.finished_runs]
    if not runs:
        return ""
    first_run = runs[0]
    exceptions = _describe_exceptions(section, runs)
    subject = f"{section.describe_in_sentence(section.evaluated_rows[0])} is" if exceptions else "All models are"
    if len(section.evaluated_rows) == 1:
        subject = "The model is"
    sentences = [
        _describe_dataset(section, first_run),
        *describe_preprocessing(section, [first_run]),
        _describe_training(subject, first_run),
        _describe_optimization(first_run.config.recipe),
        _describe_unfinished_warmup(first_run),
        _describe_augmentation(first_run),
        _describe_checkpoint(section, first_run),
        exceptions,
        _describe_tuning(section),
        _describe_seeds(section),
        _describe_evaluation(section, first_run),
        _describe_environment(section, runs),
    ]
    return " ".join(filter(None, sentences))


def _join_phrases(phrases: Iterable[str], conjunction: str = "and") -> str:
    *leading, last = dict.fromkeys(phrases)
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def _format_count(count: float, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,g} {plural or noun + 's'}"


def _describe_dataset(section: Section, run: FinishedRun) -> str:
    train, val = run.data.splits["train"], run.data.splits["val"]
    classes = _format_count(len(run.data.classes), "class", "classes")
    evaluated_count = sum(bool(metrics.boxes) for metrics in run.metrics.per_class.values())
    if evaluated_count < len(run.data.classes):
        classes = _format_count(evaluated_count, "evaluated class", "evaluated classes")
    return (
        f"We use the {section.dataset_label} dataset, with {classes}, "
        f"{train.images:,} training images ({train.boxes:,} instances) and "
        f"{val.images:,} {section.split_label} images ({val.boxes:,} instances)."
    )


def _describe_initialization(run: FinishedRun) -> str:
    config = run.config
    if config.weights:
        file_name = config.weights.replace("\\", "/").rpartition("/")[2]
        return f"from the pretrained weights {file_name}"
    if config.backbone.get("pretrained"):
        return "from a pretrained backbone"
    return "from scratch"


def _describe_training(subject: str, run: FinishedRun) -> str:
    config = run.config
    can_stop_early = 0 < config.recipe.patience < config.epochs or config.callbacks
    duration = ("up to " if can_stop_early else "") + _format_count(config.epochs, "epoch")
    sentence = (
        f"{subject} trained {_describe_initialization(run)} for {duration} with a batch size of {config.batch}, "
        f"and {'tiles' if run.data.tiling else 'images'} are resized to {config.imgsz} px on the long side."
    )
    if (accumulation := round(config.recipe.nominal_batch / config.batch)) > 1:
        sentence += f" Gradients are accumulated over {accumulation} batches."
    return sentence


def _describe_optimization(recipe: RecipeConfig) -> str:
    warmup_lengths = {"epoch": recipe.warmup_epochs, "step": recipe.warmup_steps}
    warmups = [_format_count(count, unit) for unit, count in warmup_lengths.items() if count]
    phases = []
    if warmups:
        phases.append(f"is warmed up for {'the longer of ' if len(warmups) > 1 else ''}{_join_phrases(warmups)}")
    if recipe.final_lr == 1:
        phases.append("is then constant" if warmups else "is constant")
    else:
        if recipe.hold:
            phases.append(f"stays constant until {100 * recipe.hold:g}% of training")
        phases.append(f"decays linearly to {recipe.lr * recipe.final_lr:g}")
    return (
        f"The optimizer is {OPTIMIZER_DESCRIPTIONS[recipe.optimizer]}, with a momentum of {recipe.momentum:g} and a "
        f"weight decay of {recipe.weight_decay:g}. The learning rate of {recipe.lr:g} {_join_phrases(phases)}."
    )


def _describe_unfinished_warmup(run: FinishedRun) -> str:
    recipe = run.config.recipe
    # The record counts optimizer steps, which are batches only without gradient accumulation.
    has_few_steps = round(recipe.nominal_batch / run.config.batch) <= 1 and run.training.steps <= recipe.warmup_steps
    if has_few_steps or run.training.epochs <= recipe.warmup_epochs:
        return "Training ends before the warm-up does, so the learning rate stays below this schedule."
    return ""


def _describe_augmentation(run: FinishedRun) -> str:
    recipe = run.config.recipe
    crop = run.training.crop
    has_mosaic = bool(recipe.mosaic) and not crop
    is_used = {
        f"mosaic (p = {recipe.mosaic:g})": has_mosaic,
        f"MixUp (p = {recipe.mixup:g})": has_mosaic and recipe.mixup,
        f"random scaling (±{100 * recipe.scale:g}%)": recipe.scale,
        f"random translation (±{100 * recipe.translate:g}%)": recipe.translate and (not crop or recipe.whole_share),
        "color jitter": any(recipe.hsv),
        "horizontal flips": recipe.flip_x,
        "vertical flips": recipe.flip_y,
        "transposition": recipe.transpose,
        f"rotation by a random angle (p = {recipe.rotation:g})": recipe.rotation,
        **dict.fromkeys(recipe.albumentations, True),
    }
    sentences = []
    if crop:
        sample = "collages of patches" if recipe.collage else "random crops"
        position = ", mostly around objects" if recipe.crop_on_object > 0.5 else ""
        sentences.append(
            f"Training samples are {sample} with a side of at least {crop} px{position}, and an epoch has as many "
            "pixels as one pass over the training set."
        )
    if augmentations := [name for name, value in is_used.items() if value]:
        sentences.append(f"Data augmentation consists of {_join_phrases(augmentations)}.")
    if epoch_count := round(run.config.epochs * recipe.no_flip_share):
        sentences.append(f"Flips and rotations are disabled for the last {_format_count(epoch_count, 'epoch')}.")
    if recipe.whole_share and (crop or has_mosaic):
        sentences.append(f"The last {100 * recipe.whole_share:g}% of the epochs use single whole images.")
    return " ".join(sentences)


def _describe_checkpoint(section: Section, run: FinishedRun) -> str:
    recipe = run.config.recipe
    weights = "an exponential moving average of the weights" if recipe.average_decay else "the weights"
    epoch = f"the best epoch on the {section.split_label} set" if recipe.select == "best" else "the final epoch"
    sentence = f"We evaluate {weights} at {epoch}."
    if 0 < recipe.patience < run.config.epochs:
        sentence += f" Training stops after {_format_count(recipe.patience, 'epoch')} without improvement."
    if run.config.callbacks:
        sentence += f" Training uses {section.names.format_value('callbacks', '+'.join(run.config.callbacks))}."
    return sentence


def _describe_exceptions(section: Section, runs: Sequence[FinishedRun]) -> str:
    """Compares the resolved configs, because a model can change a default such as the learning rate."""
    names = section.names
    settings = [_get_training_settings(run) for run in runs]
    keys = dict.fromkeys(key for run_settings in settings for key in run_settings)
    phrases = []
    for run, run_settings in zip(runs, settings):
        if run.choices["recipe"] != runs[0].choices["recipe"]:
            phrases.append(names.describe_setting("recipe", run.choices["recipe"]))
            keys_to_compare = [key for key in keys if not key.startswith("recipe.") or key in run.changes]
        else:
            keys_to_compare = list(keys)
        for key in keys_to_compare:
            if run_settings.get(key) != settings[0].get(key):
                phrases.append(names.describe_setting(key, run_settings.get(key)))
        if _describe_initialization(run) != _describe_initialization(runs[0]):
            phrases.append(f"training {_describe_initialization(run)}")
    if not (phrases := list(dict.fromkeys(phrases))):
        return ""
    if len(phrases) > MAX_LISTED_EXCEPTIONS:
        return "The other methods vary these settings, as the tables state."
    return f"The other methods use the same settings, except that some use {_join_phrases(phrases, 'or')}."


def _get_training_settings(run: FinishedRun) -> dict[str, object]:
    settings = {
        key: value
        for key, value in run.config.flatten_keys().items()
        if key in ("epochs", "imgsz", "batch", "data.bands", "data.tile", "data.overlap", "data.scales")
        or key.startswith("recipe.")
    }
    return settings | {"callbacks": "+".join(run.config.callbacks) or "none"}


def _describe_tuning(section: Section) -> str:
    tunings = [tuning for row in section.evaluated_rows if (tuning := row.first_run.config.tuning)]
    if not tunings:
        return ""
    subject = "each method" if len(tunings) == len(section.evaluated_rows) else "each tuned method"
    headings = [section.names.get_heading(key) for tuning in tunings for key in tuning.space]
    trial_counts = _join_phrases((str(tuning.trial_count) for tuning in tunings), "or")
    return (
        f"For {subject}, we choose the {_join_phrases(heading[0].lower() + heading[1:] for heading in headings)} "
        f"in {trial_counts} trials, on images held out from the training set."
    )


def _describe_seeds(section: Section) -> str:
    seed_counts = [len(row.finished_runs) for row in section.evaluated_rows]
    if max(seed_counts) == 1:
        return "Each configuration is trained once."
    count = str(max(seed_counts)) if len(set(seed_counts)) == 1 else f"{min(seed_counts)} to {max(seed_counts)}"
    sentence = f"Each configuration is trained with {count} random seeds; we report the mean and standard deviation."
    is_sequential = [any(run.config.sequential for run in row.runs) for row in section.evaluated_rows]
    if any(is_sequential):
        scope = "The" if all(is_sequential) else "For some configurations, the"
        sentence += f" {scope} number of seeds is chosen by a group-sequential test."
    return sentence


def _describe_evaluation(section: Section, run: FinishedRun) -> str:
    rows = section.evaluated_rows
    suppression = f"after non-maximum suppression at an IoU of {run.config.recipe.nms_iou:g}"
    if not any(row.finished_runs[0].cost.uses_nms for row in rows):
        suppression = "without non-maximum suppression"
    elif not all(row.finished_runs[0].cost.uses_nms for row in rows):
        suppression += " except for the end-to-end detectors"
    sentence = (
        f"Detections are {BOX_TYPES[run.config.task]}, and are evaluated on the {section.split_label} set with "
        f"{PROTOCOL_DESCRIPTIONS[run.config.protocol]}, {suppression}."
    )
    if run.config.task == "obb":
        sentence += " IoU is the exact polygon IoU with the annotated quadrilaterals."
    return sentence + " mAP50 is the mean AP at an IoU of 0.5, and mAP50–95 averages it over IoUs from 0.5 to 0.95."


def _describe_environment(section: Section, runs: Sequence[FinishedRun]) -> str:
    def list_versions(package: str) -> str:
        return _join_phrases((run.environment.versions[package] for run in runs), "or")

    devices = [(f"{run.config.devices} × " if run.config.devices > 1 else "") + run.environment.device for run in runs]
    precisions = [section.names.format_value("precision", run.environment.precision) for run in runs]
    return (
        f"Training runs on {_join_phrases(devices, 'or')} hardware in {_join_phrases(precisions, 'or')} precision, "
        f"with nadirlab {list_versions('nadirlab')} and PyTorch {list_versions('torch')}."
    )
