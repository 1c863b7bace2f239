from dataclasses import replace

import ann
from ann.report.summary import format_description
from tests.datasets import make_blobs


def test_description_counts_members_of_different_shapes():
    x, y = make_blobs(60)
    options = {"preset": "plain", "epochs": 1, "compile": False}
    models = [ann.train(x, y, hidden=hidden, **options) for hidden in (4, (5, 2), 4)]
    text = format_description(replace(models[0], members=[model.members[0] for model in models]))
    first, second = ("-".join(map(str, model.architecture.widths)) for model in models[:2])
    parameter_count = sum(model.architecture.parameter_count for model in models)
    assert f"3 networks, each {first} or {second} (relu), with {parameter_count} param" in text
