from model import model

import ptekit


def test_takes_relu_and_leaves_tanh():
    report = ptekit.lower(*model(), backend="acme").report
    assert [partition.operators for partition in report.partitions] == [{"aten.relu.default": 1}]
    assert [refused.operator for refused in report.cpu_operators] == ["aten.tanh.default"]
