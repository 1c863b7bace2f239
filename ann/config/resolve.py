"""Resolve the settings of a run: options override the preset, which overrides the defaults."""

from dataclasses import replace
from itertools import product

from ann.config.presets import PRESETS, DatasetProfile, Options
from ann.config.settings import Settings, parse_options
from ann.config.variants import FEATURE_OPTIONS, remove_options
from ann.core.custom import CustomLoss
from ann.core.losses import LOSSES, Huber, Quantile
from ann.core.optimizers import OPTIMIZERS
from ann.utils.errors import InputError

DEFAULT_MOMENTUM = 0.9
METRIC_VALIDATION_FRACTION = 0.125  # for metric or a tuned threshold, if the preset has none
SWEEP_OPTIONS = ("learning_rate", "seed")
LOSS_OPTIONS = {"quantile": "quantile", "huber_delta": "huber"}  # the loss that each one selects
# The options that apply to only one task.
TASK_OPTIONS = {
    **dict.fromkeys(("class_weight", "label_smoothing"), "classification"),
    **dict.fromkeys(("threshold", "goal", "test_threshold"), "classification"),
    **dict.fromkeys(("target_transform", "extrapolate"), "regression"),
}


def resolve_initial_settings(options: Options) -> Settings:
    """Return the settings that are known before the data is profiled."""
    preset = PRESETS[options.get("preset", Settings.preset)]
    return _merge_options({} if callable(preset) else preset, _expand_sweep(options)[0])


def resolve_sweep_settings(options: Options, profile: DatasetProfile) -> list[Settings]:
    """Return fully resolved settings for each trial. A run that is not a sweep has one."""
    preset = PRESETS[options.get("preset", Settings.preset)]
    defaults = preset(profile) if callable(preset) else preset
    if not (profile.has_validation_data or options.get("validation", defaults.get("validation"))):
        defaults = defaults | {"label_smoothing": 0}  # calibrating it needs validation data
    if callable(preset) and len(options.get("activation", ())) > 1:  # their count sets the depth
        depth, hidden = len(options["activation"]), defaults["hidden"]
        options = {"hidden": (*hidden, *hidden[-1:] * depth)[:depth]} | options
    trials = _expand_sweep(options)
    if len({trial.get("learning_rate") for trial in trials}) > 1 and any(
        "learning_rate" in variant for variant in options.get("variants", ())
    ):
        raise InputError("learning_rate cannot be swept while variants set it. Remove it from one.")
    return [_resolve_settings(_merge_options(defaults, trial), profile) for trial in trials]


def _expand_sweep(options: Options) -> list[Options]:
    swept = {name: options[name] for name in SWEEP_OPTIONS if isinstance(options.get(name), tuple)}
    return [options | dict(zip(swept, values, strict=True)) for values in product(*swept.values())]


def _resolve_settings(settings: Settings, profile: DatasetProfile) -> Settings:
    _check_task_options(settings, profile.task)
    _check_variants(settings)
    for name in ("augment", "jitter"):
        if getattr(settings, name) and min((profile.image_shape or (0,))[:2]) < 2:
            raise InputError(
                f"{name} needs images, but x has no image shape. "
                "Pass x with the shape (n_samples, height, width), or set image_shape."
            )
    if settings.init == "gabor" and (settings.embedding or len(profile.image_shape or ()) < 2):
        raise InputError("init='gabor' needs images and embedding=0. Use init='auto'.")
    if settings.moment_grid and (names := _find_moment_grid_conflicts(vars(settings))):
        raise InputError(f"moment_grid cannot be combined with {names[0]}. Remove one of them.")
    optimizer, momentum = settings.optimizer, settings.momentum
    if momentum is None:
        momentum = 0.0 if optimizer == "sgd" else DEFAULT_MOMENTUM
    if optimizer == "sgd" and momentum:
        optimizer = "momentum"
    return replace(
        settings,
        task=profile.task,
        loss=settings.loss or next(iter(LOSSES[profile.task])),
        quantile=settings.quantile or (Quantile.quantile if settings.loss == "quantile" else None),
        huber_delta=settings.huber_delta or (Huber.threshold if settings.loss == "huber" else None),
        optimizer=optimizer,
        momentum=momentum,
        learning_rate=settings.learning_rate or OPTIMIZERS[optimizer].default_learning_rate,
    )


def get_unsuited_options(tuned_optimizer: str | None, optimizer: str | None) -> tuple[str, ...]:
    """Return the options whose values for `tuned_optimizer` do not suit `optimizer`."""
    if optimizer in (None, tuned_optimizer) or {optimizer, tuned_optimizer} == {"adamw", "muon"}:
        return ()
    return ("learning_rate", "weight_decay", "gates", "gate_decay")


def _merge_options(preset: Options, options: Options) -> Settings:
    preset = parse_options(preset)
    preset_names = set(preset)
    for name in get_unsuited_options(preset.get("optimizer"), options.get("optimizer")):
        preset.pop(name, None)
    if get_unsuited_options(preset.get("optimizer"), options.get("optimizer")):
        preset.pop("momentum", None)  # Adam's beta1 would turn "sgd" into "momentum"
    if preset.get("init") == "gabor" and not _suits_gabor_init(options):
        del preset["init"]
    if options.get("init", preset.get("init")) != "gabor":  # random weights need the full rate
        preset.pop("first_layer_rate", None)
    if _find_moment_grid_conflicts(options):
        preset.pop("moment_grid", None)
    if "augment" in options:  # it replaces or disables the preset's other augmentation
        preset.pop("jitter", None)
    if options.get("embedding") == 0:  # the network then reads the columns themselves
        preset = {name: value for name, value in preset.items() if name not in FEATURE_OPTIONS}
    if "epochs" in options:  # the preset's patience is a fraction of the preset's epochs
        preset.pop("patience", None)
    if "validation" in options:  # all members share an explicit validation split
        preset.pop("bagging", None)
    if "metric" in options or isinstance(options.get("decision_threshold"), str):
        preset["validation"] = preset.get("validation") or METRIC_VALIDATION_FRACTION
    for name, loss in LOSS_OPTIONS.items():
        if name in options and (options := {"loss": loss} | options)["loss"] != loss:
            raise InputError(f"{name} is for loss={loss!r}, but loss is {options['loss']!r}.")
    if options.get("loss") == "quantile":  # the model would fit the quantile of its own noise
        preset.pop("dropout", None)
    if isinstance(options.get("loss"), CustomLoss):  # it may assume targets of 0 and 1
        preset.pop("label_smoothing", None)
    fixed_names = options.keys() | (preset_names - preset.keys())
    return Settings(**_adapt_variants(preset, options, fixed_names) | options)


def _suits_gabor_init(options: Options) -> bool:
    """Its large weights need relu units, Adam's normalized steps, and pixels in [0, 1]."""
    return (
        set(options.get("activation", ())) <= {"relu"}
        and options.get("optimizer", "adam") in ("adam", "adamw", "muon")
        and options.get("preprocess", "auto") in ("auto", "sqrt")
        and not options.get("embedding")
    )


def _find_moment_grid_conflicts(options: Options) -> list[str]:
    """Return the options that treat each pixel as a column of its own."""
    names = [name for name in (*FEATURE_OPTIONS, "extrapolate") if options.get(name)]
    is_per_column = options.get("preprocess", "auto") not in ("auto", "none", "sqrt")
    return names + ["preprocess"] * is_per_column


def _adapt_variants(preset: Options, options: Options, fixed_names: set[str]) -> Options:
    """Return `preset` with variants that keep `fixed_names`, and as many members for each."""
    variants = preset.get("variants", ())
    members_per_variant = preset.get("ensemble", 1) // max(len(variants), 1)
    if "variants" in options:
        variants = options["variants"]
    elif "ensemble" in options:  # the model then has exactly that many members
        return preset | {"variants": (), "selection": False}
    else:
        variants = remove_options(variants, fixed_names)
        variants = tuple(each for i, each in enumerate(variants) if each not in variants[:i])
    return preset | {"variants": variants, "ensemble": members_per_variant * max(len(variants), 1)}


def _check_variants(settings: Settings) -> None:
    if settings.ensemble % len(settings.get_variants()):
        raise InputError(
            f"ensemble={settings.ensemble} is not a multiple of {len(settings.variants)} variants."
        )
    for variant, name in product(settings.variants, FEATURE_OPTIONS):
        if variant.get(name) and variant[name] != getattr(settings, name):
            raise InputError(
                f"A variant has {name}={variant[name]}, but the run has {getattr(settings, name)}. "
                "The members share their features, so a variant can only switch it off."
            )


def _check_task_options(settings: Settings, task: str) -> None:
    if isinstance(settings.loss, str) and settings.loss not in LOSSES[task]:
        raise InputError(
            f"loss={settings.loss!r} does not support {task}. Use {', '.join(LOSSES[task])}."
        )
    for name, option_task in TASK_OPTIONS.items():
        if task != option_task and getattr(settings, name) not in (None, 0, "auto", "none"):
            hint = " If the targets are labels, set task to classification."
            raise InputError(
                f"{name} is for {option_task}, but the task is {task}."
                + hint * (task == "regression")
            )
