import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import ann
from ann.training.hard_rows import _compute_probe_margins
from tests.examples import load_digits
from tests.training.test_synthetic_digits import plan_run

IMAGES, LABELS = load_digits(1000)


def count_samples(labels, epoch_count=12):
    """Return the mean number of times that an epoch samples each row."""
    plan = plan_run(IMAGES, labels, hard_fraction=0.6, synthetic_digits=0, validation=0)
    sampler = plan.batch_source.create_sampler(plan.settings)
    batches = [sampler.make_epoch_schedule(e + 1, plan.settings, 0) for e in range(epoch_count)]
    indices = [batch.row_indices[batch.loss_weights[..., 0] > 0] for batch in batches]
    return np.bincount(np.concatenate(indices), minlength=len(labels)) / epoch_count


def test_hard_rows_are_repeated_and_every_row_and_class_keeps_its_share():
    counts = count_samples(LABELS)
    model = ann.train(IMAGES, LABELS, preset="plain", hidden=32, epochs=3, compile=False)
    order = np.argsort(model.predict_proba(IMAGES).max(axis=1))
    assert counts[order[:200]].mean() > 1.5 * counts[order[-200:]].mean()
    assert counts.min() >= 0.25 and counts.mean() == pytest.approx(1)
    np.testing.assert_allclose(np.bincount(LABELS, counts), np.bincount(LABELS), rtol=0.02)


def test_margins_do_not_depend_on_blas_threads():
    images, labels = load_digits(4000)
    margins = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            margins.append(_compute_probe_margins(images[:, ::2, ::2].astype("float32"), labels))
    np.testing.assert_array_equal(*margins)
    np.testing.assert_array_equal(margins[0], np.rint(margins[0]))


def test_wrong_labels_are_not_amplified():
    is_wrong = np.arange(len(LABELS)) % 10 == 0
    shifts = np.random.default_rng(0).integers(1, 10, len(LABELS))
    assert count_samples(np.where(is_wrong, (LABELS + shifts) % 10, LABELS))[is_wrong].mean() < 1.1


@pytest.mark.parametrize(("x", "task"), [(IMAGES[:, 14], "auto"), (IMAGES, "regression")])
def test_explicit_option_rejects_other_data(x, task):
    with pytest.raises(ann.InputError, match="hard_fraction needs images with one class each"):
        ann.train(x, LABELS, preset="plain", task=task, hard_fraction=0.5)
