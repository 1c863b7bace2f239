"""Fit the preprocessing, and build the plan of a run: settings, a step and a source per split."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ann.config.presets import PRESETS, DatasetProfile, Options
from ann.config.resolve import SWEEP_OPTIONS, resolve_initial_settings, resolve_sweep_settings
from ann.config.settings import Settings
from ann.core.optimizers import OPTIMIZERS
from ann.core.scaling import Scaling
from ann.core.step import Architecture, TrainingStep
from ann.data.dataset import Dataset, Samples, get_read_options
from ann.data.schema import ProbeTargets
from ann.inference.forward import preserves_sparsity
from ann.model.model import Model
from ann.preprocessing.handwriting import are_digits, is_handwriting, tolerates_jitter
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder, fit_input_encoder
from ann.preprocessing.scaling import are_flattened_images, fit_scaling, get_layer_image_shape
from ann.preprocessing.targets import LabelEncoder, TargetEncoder, count_outputs
from ann.preprocessing.task import check_known_labels, choose_task, is_categorical
from ann.training.hard_rows import add_row_frequencies, check_hard_fraction
from ann.training.sources.base import DataSource, DataSplits, SampleScan, TrainingSelection
from ann.training.sources.disk import DiskScan
from ann.training.sources.memory import MemoryScan
from ann.training.split_record import (
    SplitRecord,
    compute_checksum,
    inherit_validation_options,
    make_split_record,
    repeats_unconstrained_split,
)
from ann.training.split_rules import SplitRules, inherit_column_options, resolve_split_rules
from ann.training.synthetic_rows import append_synthetic_digits, check_synthetic_digits
from ann.training.target_encoding import FoldStatistics, add_target_encoding, fit_statistics
from ann.training.target_features import find_target_features
from ann.training.target_setup import fit_extrapolation, fit_targets
from ann.utils.arrays import is_sparse
from ann.utils.errors import InputError

SWEEP_VALIDATION_FRACTION = 0.1  # a sweep needs validation rows to select a trial


@dataclass(frozen=True)
class TrainingPlan:
    sweep: list[Settings]  # they differ only in learning rate and seed; most runs have one
    step: TrainingStep
    input_encoder: InputEncoder
    scaling: Scaling
    target_encoder: TargetEncoder
    splits: DataSplits[DataSource]  # with bagging, `validation` lists the rows fold by fold
    split_record: SplitRecord = field(default_factory=lambda: SplitRecord(seed=0))
    refit_source: DataSource | None = None  # after a split by time: training and validation rows
    fold_statistics: FoldStatistics | None = None

    @property
    def settings(self) -> Settings:
        return self.sweep[0]

    @property
    def has_folds(self) -> bool:
        return self.train.folds is not None

    @property
    def train(self) -> DataSource:
        return self.splits.train

    @cached_property
    def batch_source(self) -> DataSource:
        """The rows that batches are sampled from: those of `train`, then any synthetic ones."""
        source = append_synthetic_digits(self.train, self.input_encoder, self.settings)
        return add_row_frequencies(source, self.input_encoder.image_stats, self.settings)

    @property
    def architecture(self) -> Architecture:
        return self.step.architecture

    @cached_property
    def checksums(self) -> dict[str, int]:
        train_matrix = self.train.get_sample().matrix
        return {
            name: compute_checksum(source, None if name == "training" else train_matrix)
            for name, source in self.splits.to_dict().items()
        }


@dataclass(frozen=True)
class Preprocessing:
    """The resolved settings, the fitted encoders and the encoded data."""

    sweep: list[Settings]
    input_encoder: InputEncoder
    target_encoder: TargetEncoder
    splits: DataSplits[DataSource]  # of the training data, with no validation split yet
    validation: DataSource | None  # passed by the caller
    test: DataSource | None  # passed by the caller
    split_seed: int
    has_source_validation: bool
    is_constrained: bool  # whether the splits respect duplicates, groups and time
    row_count: int  # of the training and validation rows; an estimate for constrained rows on disk
    target_features: tuple[int, ...]  # the columns of an input array that equal a target


def fit_preprocessing(
    data: Dataset,
    options: Options,
    validation: Samples | None = None,
    sample_weight: Any = None,
    start_model: Model | None = None,
    start_record: SplitRecord | None = None,
    groups: Any = None,
    is_resumed: bool = False,
) -> Preprocessing:
    """Hold out the test split, fit the encoders, and resolve the settings from parsed `options`.

    The encoders of a `start_model` are reused. With `start_record`, equal data splits equally.
    """
    settings = resolve_initial_settings(options)
    split_seed = start_record.seed if start_record else settings.seed
    scan = _scan_samples(data.train, "the data", settings.task)
    task = "classification"
    if not scan.has_one_hot_targets:
        y, has_images = scan.get_task_targets(), bool(data.image_shape)
        task = choose_task(settings, y, has_images, is_categorical(data.train.y))
    test_fraction = 0 if data.test else settings.test_fraction
    split_settings = replace(settings, seed=split_seed, test_fraction=test_fraction)
    rules, sample = SplitRules(), scan.get_sample()
    row_count = len(data.train.x if data.train.on_disk else sample.y)
    if is_resumed:
        is_constrained = bool(start_record and start_record.is_constrained)
    else:
        is_requested = groups is not None or bool(settings.group_column or settings.time_column)
        is_constrained = is_requested or not repeats_unconstrained_split(
            start_record, split_settings, row_count, sample_weight is not None
        )
    if is_constrained:
        if start_model:
            options = inherit_column_options(start_model.settings, sample.x, groups) | options
            settings = resolve_initial_settings(options)
        rules = resolve_split_rules(sample, data.train, settings, task, groups)
        if not (test_fraction or (not validation and _may_split_validation(options, start_model))):
            rules = replace(rules, groups_duplicates=False)  # on disk, the search reads all rows
        options = options | rules.get_column_options()
    selection = scan.select_training_rows(split_settings, task, sample_weight, rules)
    if data.validation and task == "classification" and not settings.classes:
        labels = _scan_samples(data.validation, "the validation data", task).get_task_targets()
        selection = selection._replace(y=np.concatenate([selection.y, labels]))
    if start_model and start_record and start_record.row_count == selection.row_count:
        options = inherit_validation_options(start_model, options)

    target_features: tuple[int, ...] = ()
    if start_model:
        input_encoder = start_model.input_encoder
        matrix = input_encoder.encode(selection.sample.x)
    else:
        input_encoder, matrix = fit_input_encoder(
            selection.sample.x,
            data.image_shape,
            settings.preprocess,
            settings,
            rules.dropped_columns,
            ProbeTargets(selection.sample.y, selection.sample_indices, task == "classification"),
        )
        input_encoder = replace(input_encoder, read_options=get_read_options(data))
        if not (input_encoder.table or input_encoder.image_shape):
            target_features = find_target_features(matrix.values, selection.sample.y)
    profile = _profile_dataset(settings, task, selection, input_encoder, matrix)
    profile = replace(profile, is_digits=profile.is_digits and not data.train.on_disk)
    sweep = resolve_sweep_settings(options, replace(profile, has_validation_data=bool(validation)))
    sweep, target_encoder = fit_targets(sweep, data.train, selection, matrix, start_model)
    if sweep[0].hard_fraction:
        check_hard_fraction(sweep[0], input_encoder.image_stats, data.train.on_disk)
    if sweep[0].synthetic_digits:
        check_synthetic_digits(input_encoder, target_encoder, data.train.on_disk)
        if not start_model:
            input_encoder = replace(input_encoder, guides_segmentation=True)

    def encode_split(samples: Samples, split_name: str) -> DataSource:
        scan = _scan_samples(samples, f"the {split_name} data", target_encoder.task)
        return scan.encode(input_encoder, target_encoder, settings.classes)

    return Preprocessing(
        sweep,
        input_encoder,
        target_encoder,
        splits=selection.encode(input_encoder, matrix, target_encoder),
        validation=encode_split(validation, "validation") if validation else None,
        test=encode_split(data.test, "test") if data.test else None,
        split_seed=split_seed,
        has_source_validation=data.validation is not None,
        is_constrained=is_constrained,
        row_count=selection.row_count,
        target_features=target_features,
    )


def build_training_plan(
    preprocessing: Preprocessing,
    start_model: Model | None = None,
    start_record: SplitRecord | None = None,
) -> TrainingPlan:
    """Weight the rows, hold out the validation split, and fit the scaling."""
    sweep, seed = preprocessing.sweep, preprocessing.split_seed
    input_encoder, target_encoder = preprocessing.input_encoder, preprocessing.target_encoder
    settings, (source, _, test) = sweep[0], preprocessing.splits
    splits = DataSplits(apply_class_weights(source, settings, target_encoder), test=test)
    refit_source = None
    fraction = settings.validation or (SWEEP_VALIDATION_FRACTION if len(sweep) > 1 else 0)
    if fraction and not preprocessing.validation:
        refit_source = splits.train if source.is_split_by_time else None
        splits = splits.train.split_validation(replace(settings, seed=seed), fraction)
        splits = splits._replace(test=test)
    split_record = make_split_record(splits, seed, preprocessing.row_count, start_record)
    split_record = replace(
        split_record,
        has_source_validation=preprocessing.has_source_validation,
        is_constrained=preprocessing.is_constrained,
    )
    splits = DataSplits(
        splits.train, preprocessing.validation or splits.validation, preprocessing.test or test
    )

    fitted = refit_source or splits.train
    if start_model:
        scaling = start_model.scaling
    else:
        sample = fitted.get_sample()
        preprocess, scaling = fit_scaling(
            settings,
            input_encoder,
            sample.matrix,
            sample.row_indices,
            preprocessing.target_features,
        )
        sweep = [replace(trial, preprocess=preprocess) for trial in sweep]
        scaling = add_target_encoding(
            sweep[0], input_encoder, scaling, target_encoder, splits.train
        )
    scaling, fold_statistics = fit_statistics(settings, scaling, target_encoder, splits.train)
    scaling = fit_extrapolation(settings, input_encoder, scaling, target_encoder, fitted)
    step = _make_training_step(sweep[0], input_encoder, scaling, target_encoder)
    supports_sparse = preserves_sparsity(step.architecture, scaling)
    for name, split in splits.to_dict().items():
        if is_sparse(split.get_sample().matrix.values) and not supports_sparse:
            raise InputError(
                f"The {name} data is sparse, but the preprocessing was fitted to dense rows and "
                "does not preserve zeros. Pass its toarray(), or make all splits sparse."
            )
    return TrainingPlan(
        sweep,
        step,
        input_encoder,
        scaling,
        target_encoder,
        splits,
        split_record,
        refit_source,
        fold_statistics,
    )


def apply_class_weights(
    source: DataSource, settings: Settings, target_encoder: TargetEncoder
) -> DataSource:
    """Multiply the sample weights by the class weights. This takes one pass over the targets."""
    if settings.class_weight and isinstance(target_encoder, LabelEncoder):
        names = target_encoder.names
        totals = np.zeros(len(names))
        for y, weights in source.iter_targets():
            totals += np.bincount(y[:, 0], weights, len(names))
        if isinstance(settings.class_weight, dict):
            check_known_labels("class_weight", settings.class_weight, names)
            factors = np.array([settings.class_weight.get(name, 1.0) for name in names])
        else:
            factors = 1 / np.where(totals > 0, totals, 1)
    elif source.has_weights:
        totals, factors = np.zeros(1), np.ones(1)
        for y, weights in source.iter_targets():
            totals += len(y) if weights is None else weights.sum()
    else:
        return source
    if not (total := float(factors @ totals)):
        raise InputError("Every row has a weight of zero: check sample_weight and class_weight.")
    return source.scale_weights(factors, total)


def _may_split_validation(options: Options, start_model: Model | None) -> bool:
    """Return False only if no validation split can follow, before the preset is resolved."""
    settings = resolve_initial_settings(options)
    is_sweep = any(isinstance(options.get(name), tuple) for name in SWEEP_OPTIONS)
    has_default = "validation" not in options and (
        start_model or callable(PRESETS[settings.preset])
    )
    return bool(settings.validation or is_sweep or has_default)


def _scan_samples(samples: Samples, name: str, task: str) -> SampleScan:
    return DiskScan(samples, name, task) if samples.on_disk else MemoryScan(samples, name, task)


def _profile_dataset(
    settings: Settings,
    task: str,
    selection: TrainingSelection,
    input_encoder: InputEncoder,
    matrix: FeatureMatrix,
) -> DatasetProfile:
    profile = DatasetProfile(
        selection.row_count, input_encoder.feature_count, task, input_encoder.image_shape
    )
    if not callable(PRESETS[settings.preset]):  # a fixed preset ignores the other fields
        return profile
    indices, y = selection.sample_indices, selection.sample.y
    if stats := input_encoder.image_stats:
        if task != "classification":
            return profile
        if not is_handwriting(input_encoder, matrix, indices, y):
            is_tolerant = tolerates_jitter(input_encoder, matrix, indices, y)
            is_plain = stats.background is not None
            return replace(profile, tolerates_jitter=is_tolerant, has_plain_background=is_plain)
        is_digits = are_digits(input_encoder, matrix, indices, y, selection.y)
        assert stats.stroke_stats
        size = stats.stroke_stats.size / stats.stroke_stats.stroke
        return replace(profile, is_handwriting=True, is_digits=is_digits, size_in_strokes=size)
    if is_sparse(matrix.values) or are_flattened_images(input_encoder, matrix, indices):
        return profile
    if text_spans := input_encoder.table and input_encoder.table.text_spans:
        profile = replace(
            profile,
            text_feature_count=len(input_encoder.text_features),
            has_primary_text=any(span.is_primary for span in text_spans),
        )
    class_count = len(np.unique(y)) if task == "classification" else 0
    return replace(profile, is_table=True, class_count=class_count)


def _make_training_step(
    settings: Settings, input_encoder: InputEncoder, scaling: Scaling, target_encoder: TargetEncoder
) -> TrainingStep:
    embedding = scaling.embedding
    feature_count = len(embedding.column) if embedding else input_encoder.feature_count
    feature_count = settings.moment_grid**2 or feature_count
    output_count = count_outputs(target_encoder)
    is_binary = output_count == 2 and settings.task == "classification"
    if is_binary and settings.loss in ("perceptron", "binary-cross-entropy"):
        output_count = 1  # the second unit would only mirror the first
    return TrainingStep(
        settings.build_architecture(feature_count, output_count),
        OPTIMIZERS[settings.optimizer],
        use_dropout=any(member.dropout for member in settings.get_member_settings()),
        augment_shape=get_layer_image_shape(input_encoder, scaling) if settings.augment else None,
        jitter_shape=input_encoder.image_shape if settings.jitter else None,
    )
