"""The default, parser and help text of each training option, for the CLI and `ann.train`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any

from ann.config.formula_parsers import LOSS_NAMES, parse_activations, parse_loss
from ann.config.metric_names import METRICS, parse_decision_threshold
from ann.config.presets import PRESETS
from ann.config.validators import (
    OptionParser,
    format_label,
    make_choice_parser,
    make_float_parser,
    make_integer_parser,
    make_keyword_parser,
    make_list_parser,
    make_sweep_parser,
    parse_column_name,
    parse_column_names,
    parse_count,
    parse_date_format,
    parse_flag,
    parse_fraction,
    parse_label_weights,
    parse_non_negative,
    parse_path,
    parse_positive,
    parse_text,
)
from ann.config.variants import VARIANT_OPTIONS, Variant, parse_variants
from ann.core.activations import ACTIVATIONS
from ann.core.custom import CustomActivation, CustomLoss
from ann.core.initializers import INITIALIZERS
from ann.core.losses import LOSSES, Loss, get_loss
from ann.core.optimizers import OPTIMIZERS
from ann.core.schedules import SCHEDULES
from ann.core.step import Architecture
from ann.utils.errors import FormulaError, InputError

DEFAULT_TEST_FRACTION = 0.2  # of the CLI; `ann.train` defaults to 0
COLUMN_TYPE_OPTIONS = ("categorical_columns", "numeric_columns", "text_columns", "drop_columns")
CUSTOM_HELP = "; or in Python, a custom object"


def _option(default: Any, parser: OptionParser, help: str) -> Any:
    return field(default=default, metadata={"parser": parser, "help": help})


def _choice(default: str | None, names: Collection[str], help: str) -> Any:
    return _option(default, make_choice_parser(names), f"{help}: {', '.join(names)}")


@dataclass(frozen=True)
class Settings:
    """The defaults are those of the preset `plain`. None means disabled, or inferred."""

    preset: str = _choice("auto", PRESETS, "defaults for the other options")

    hidden: tuple[int, ...] = _option(
        (100,), make_list_parser(parse_count), "hidden layer widths, such as 256,128, or none"
    )
    activation: tuple[str | CustomActivation, ...] = _option(
        ("relu",),
        parse_activations,
        f"activation of all hidden layers, or one per layer: {', '.join(ACTIVATIONS)}{CUSTOM_HELP}",
    )
    loss: str | CustomLoss | None = _option(
        None, parse_loss, f"loss function: {', '.join(LOSS_NAMES)}{CUSTOM_HELP}"
    )
    quantile: float | None = _option(
        None,
        make_float_parser("a fraction in (0, 1)", lambda number: 0 < number < 1),
        "the quantile that the quantile loss predicts; by default 0.9",
    )
    huber_delta: float | None = _option(
        None, parse_positive, "the scaled error at which the huber loss turns linear; by default 1"
    )
    embedding: int = _option(
        0, make_integer_parser(0, 1000), "piecewise-linear embedding bins per numeric column"
    )
    periodic: int = _option(
        0, make_integer_parser(0, 100), "cosines of a value's rank, per numeric column"
    )
    target_encoding: bool = _option(
        False, parse_flag, "add the out-of-fold mean target and count of categories and their pairs"
    )
    lookup_rate: float = _option(
        1.0, parse_non_negative, "factor on the learning rate of large categorical columns and text"
    )
    gates: bool = _option(False, parse_flag, "learn a gate per input, to suppress noise features")
    gate_decay: float = _option(
        0.1,
        make_float_parser("a number from 0 to 0.6", lambda number: 0 <= number <= 0.6),
        "weight decay of the gates; more of it keeps fewer inputs",
    )
    init: str = _choice("auto", ["auto", *INITIALIZERS, "gabor"], "weight initializer")

    optimizer: str = _choice("adam", OPTIMIZERS, "optimizer")
    learning_rate: float | None = _option(
        None, make_sweep_parser(parse_positive), "peak learning rate; several values run a sweep"
    )
    first_layer_rate: float = _option(
        1.0, parse_non_negative, "factor on the learning rate of the first layer"
    )
    momentum: float | None = _option(None, parse_fraction, "momentum of SGD, or beta1 of Adam")
    beta2: float = _option(0.999, parse_fraction, "decay rate of Adam's second moment")
    epsilon: float = _option(1e-8, parse_positive, "term added to Adam's denominator")
    schedule: str = _choice("constant", SCHEDULES, "learning rate schedule")
    warmup: float = _option(0.0, parse_fraction, "fraction of the steps for learning rate warm-up")
    averaging: float = _option(
        0.0, parse_fraction, "keep the mean weights of about this fraction of the latest steps"
    )
    epochs: int = _option(10, parse_count, "maximum number of epochs")
    batch_size: int | str = _option(
        128, make_keyword_parser("full", parse_count), "rows per step, or full"
    )
    shuffle: bool = _option(True, parse_flag, "shuffle the training rows in each epoch")
    seed: int = _option(
        0,
        make_sweep_parser(make_integer_parser(0, 2**32 - 1)),
        "random seed; several values run a sweep",
    )

    weight_decay: float = _option(
        0.0, parse_non_negative, "weight decay: decoupled in adamw, otherwise an L2 penalty"
    )
    dropout: float = _option(0.0, parse_fraction, "dropout probability of the hidden units")
    label_smoothing: float = _option(
        0.0, parse_fraction, "fraction of each target that is distributed over all classes"
    )
    class_weight: str | dict[str, float] | None = _option(
        None,
        make_keyword_parser("balanced", parse_label_weights),
        "loss weight per class: balanced, or weights such as cat=1,dog=2.5",
    )

    augment: bool = _option(False, parse_flag, "randomly distort the training images in each step")
    distortion: float = _option(1.0, parse_positive, "augmentation strength; 1 suits handwriting")
    jitter: float = _option(
        0.0, parse_fraction, "probability of shifting a training image by a pixel, on each axis"
    )
    synthetic_digits: int = _option(
        0,
        make_integer_parser(0, 10**6),
        "number of generated digits, in regional forms, to add to handwritten digits 0 to 9",
    )
    hard_fraction: float = _option(
        0.0, parse_fraction, "fraction of each epoch that is sampled from the hardest images"
    )
    ensemble: int = _option(
        1, make_integer_parser(1, 1000), "number of networks whose logits are averaged"
    )
    variants: tuple[Variant, ...] = _option(
        (),
        lambda value: parse_variants(value, OPTION_PARSERS),
        "how the members differ, such as 'hidden=64,64 dropout=0.1; hidden=32', or none: "
        + ", ".join(VARIANT_OPTIONS),
    )
    selection: bool = _option(
        False, parse_flag, "stop each variant separately, and drop those that do not help"
    )
    bagging: bool = _option(False, parse_flag, "give each ensemble member its own validation fold")

    validation: float = _option(
        0.0, parse_fraction, "validation data, or the fraction of the rows to hold out for it"
    )
    patience: int | None = _option(
        None, parse_count, "stop after this many epochs without a lower loss"
    )
    time_limit: float | None = _option(
        None, parse_positive, "seconds for the whole fit; the schedule is shortened to fit them"
    )
    metric: str | None = _choice(
        None, METRICS, "what early stopping and ensemble selection optimize, instead of the loss"
    )
    decision_threshold: float | str | None = _option(
        None,
        parse_decision_threshold,
        "probability from which the second of two classes, or a label, is predicted; "
        "f1 or balanced_accuracy tunes it on the validation rows",
    )
    threshold: float | None = _option(
        None, parse_fraction, "for goal, a row is correct if only its class's output exceeds this"
    )
    goal: float | None = _option(
        None, parse_fraction, "stop when the training accuracy exceeds this fraction"
    )
    test_threshold: float | None = _option(
        None, parse_fraction, "also report the test accuracy at this output threshold"
    )

    task: str = _choice("auto", ["auto", *LOSSES], "prediction task")
    target_transform: str = _choice(
        "auto", ["auto", "none", "log"], "scale on which regression targets are fitted"
    )
    extrapolate: bool = _option(
        False, parse_flag, "continue a regression's linear trends beyond the training range"
    )
    preprocess: str = _choice(
        "none", ["auto", "none", "standard", "robust", "minmax-row", "sqrt"], "input scaling"
    )
    moment_grid: int = _option(
        0,
        make_integer_parser(0, 256),
        "centre, deslant and rescale each symbol onto a grid of this side; 0 keeps the pixels",
    )
    categorical_columns: tuple[str, ...] = _option(
        (), parse_column_names, "columns to read as categories"
    )
    numeric_columns: tuple[str, ...] = _option((), parse_column_names, "columns to read as numbers")
    text_columns: tuple[str, ...] = _option(
        (), parse_column_names, "columns to encode as free text, by their n-grams"
    )
    drop_columns: tuple[str, ...] = _option(
        (), parse_column_names, "columns to exclude from the inputs"
    )
    day_first: bool | None = _option(None, parse_flag, "whether 03/04/2025 is 3 April, not 4 March")
    date_format: str | None = _option(
        None, parse_date_format, "the strptime format of dates; every column that matches is a date"
    )
    classes: tuple[str, ...] | None = _option(
        None, make_list_parser(format_label), "use only the rows with these labels"
    )
    limit: int | None = _option(None, parse_count, "use only the first N training rows")
    test_fraction: float = _option(
        0.0, parse_fraction, "fraction of the rows to hold out if the data has no test split"
    )
    group_column: str | None = _option(
        None,
        parse_column_name,
        "keep rows with the same value together in every split; none also separates duplicates",
    )
    time_column: str | None = _option(
        None, parse_column_name, "hold out the latest rows by this column; none splits at random"
    )

    device: str = _option("auto", parse_text, "training device: auto, cpu, cuda or cuda:N")
    fallback: bool = _option(True, parse_flag, "fall back to the CPU if the device fails")
    precision: str = _choice("float32", ["float32", "float64", "bfloat16"], "floating-point type")
    compile: bool = _option(True, parse_flag, "compile the training step, or else run it eagerly")
    threads: int | None = _option(None, parse_count, "maximum number of CPU threads")
    progress: bool = _option(True, parse_flag, "show a progress bar in a terminal or notebook")
    report: bool = _option(True, parse_flag, "write report.html to the output directory")
    out: str | None = _option(None, parse_path, "output directory for the model and the metrics")

    @property
    def dtype(self) -> str:
        """The dtype of weights and accumulators. bfloat16 applies only to matmul operands."""
        return "float64" if self.precision == "float64" else "float32"

    def get_variants(self) -> tuple[Variant, ...]:
        """Return at least one. By default, every second member with gates has no embedding."""
        is_paired = self.embedding > 1 and self.gates and self.ensemble % 2 == 0
        return self.variants or (({}, {"embedding": 0}) if is_paired else ({},))

    def get_member_settings(self) -> list["Settings"]:
        """Return the settings of each member. The variants repeat, once for each fold."""
        variants = [replace(self, **variant) for variant in self.get_variants()]
        return variants * (self.ensemble // len(variants))

    def build_loss(self) -> Loss:
        """Build the loss. `task` and `loss` must already be resolved."""
        if isinstance(self.loss, CustomLoss):
            return self.loss
        name = str(self.loss)
        return get_loss(self.task, name, self.target_transform, self.quantile, self.huber_delta)

    def build_architecture(self, feature_count: int, output_count: int) -> Architecture:
        """Build the architecture. `task` and `loss` must already be resolved."""
        shapes = [variant.get("hidden", self.hidden) for variant in self.variants]
        hidden = max(shapes, key=lambda widths: (len(widths), widths), default=self.hidden)
        names = self.activation * len(hidden) if len(self.activation) == 1 else self.activation
        if len(names) != len(hidden):
            raise InputError(
                f"activation has {len(names)} names for {len(hidden)} hidden layers. "
                "Give one name, or one for each layer."
            )
        return Architecture(
            widths=(feature_count, *hidden, output_count),
            activations=tuple(
                ACTIVATIONS[name] if isinstance(name, str) else name for name in names
            ),
            loss=self.build_loss(),
            precision=self.dtype,
            scale_by_row=self.preprocess == "minmax-row",
            clip_outliers=self.preprocess == "robust",
            take_sqrt=self.preprocess == "sqrt",
        )


OPTION_PARSERS: dict[str, OptionParser] = {
    entry.name: entry.metadata["parser"] for entry in fields(Settings)
}


def check_option_names(names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            matches = get_close_matches(name, known_names, 1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise InputError(f"Unknown option {name!r}.{hint}")


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and normalize `options`, and drop those that are None."""
    check_option_names(options, OPTION_PARSERS)
    parsed = {}
    for name, value in options.items():
        try:
            if value is not None:
                parsed[name] = OPTION_PARSERS[name](value)
        except FormulaError:
            raise
        except ValueError as error:
            raise InputError(f"{name} must be {error}, not {value!r}.") from None
    return parsed
