"""Device placement, tried with the demo backend."""

import copy
import os
import random

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.propagate_device_config import PropagateDeviceConfig

import ptekit
from ptekit.backends.demo import DemoPartitioner
from ptekit.exir_ext.device import executorch_config, list_transfers
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.devices import On, Placement, partitioners
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.runners import simulate

X, Y = randn(2, 2), randn(2, 2, seed=1)
UP, DOWN = ("cpu", "cuda:0"), ("cuda:0", "cpu")


def model_of(function):
    return Function(
        function, on=On(), weight=torch.nn.Parameter(randn(2, 2, seed=2)), total=torch.full((2, 2), 5.0)
    )


def by_lower(program, io):
    lowered = ptekit.lower(program, backend=partitioners(), io=io)
    return lowered.buffer, lowered.report.transfers


def by_standard_flow(program, io):
    emitted = to_edge_transform_and_lower(program, partitioner=partitioners()).to_executorch(
        executorch_config(io)
    )
    return emitted.buffer, list_transfers(emitted)


def placed(flow, model, io, *calls, dynamic=None):
    eager = copy.deepcopy(model)
    buffer, transfers = flow(export(model, *calls[0], dynamic=dynamic), io)
    placement = Placement(buffer)
    placement.assert_sound()
    assert [(transfer.source, transfer.destination) for transfer in transfers] == placement.copies
    assert_matches_eager(simulate, buffer, eager, *calls)
    return placement


def through_views(m, x, y):
    return m.on.cuda0(torch.sin, m.on.cuda0(torch.add, x, y).view(4).unsqueeze(0))


def many_users(m, x, y):
    z = m.on.cuda0(torch.add, x, x)
    return m.on.cuda0(torch.mm, z.cos() * z.view(2, 2, 1).exp()[..., 0], x)


def two_devices(m, x, y):
    return m.on.cuda1(torch.add, m.on.cuda0(torch.mm, x, m.weight), m.weight) * m.weight


def with_state(m, x, y):
    return m.total.copy_(m.on.cuda0(torch.add, m.total, x)) * 2


# name: (the model, its copies with host I/O, with device I/O)
CASES = {
    "one delegate": (lambda m, x, y: m.on.cuda0(torch.add, x, y), [UP, UP, DOWN], []),
    "a host delegate": (lambda m, x, y: m.on.host(torch.add, x, y), [], []),
    "several outputs": (lambda m, x, y: m.on.cuda0(lambda: (x.sin(), x + y)), [UP, UP, DOWN, DOWN], []),
    "views between delegates": (through_views, [UP, UP, DOWN], []),
    "views at the boundary": (lambda m, x, y: m.on.cuda0(torch.sin, x.view(4))[None], [UP, DOWN], []),
    "views returned beside a host tensor": (
        lambda m, x, y: (m.on.cuda0(torch.sin, x).view(4), x.view(4), y.cos()),
        [UP, DOWN],
        [],
    ),
    "many users": (many_users, [UP, DOWN, UP, DOWN], [DOWN, UP]),
    "a constant for two devices and the host": (
        two_devices,
        [UP, DOWN, ("cpu", "cuda:1"), ("cuda:1", "cpu")],
        [DOWN, ("cpu", "cuda:1"), ("cuda:1", "cpu")],
    ),
    "state": (with_state, [UP, UP, DOWN], [UP, DOWN]),
}


@pytest.mark.parametrize("flow", [by_lower, by_standard_flow])
@pytest.mark.parametrize("io", ["host", "device"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.extended
def test_fewest_copies(name, io, flow):
    function, *copies = CASES[name]
    assert placed(flow, model_of(function), io, [X, Y], [Y, X]).copies == copies[io == "device"]


@pytest.mark.parametrize("flow", [by_lower, by_standard_flow])
def test_dynamic_views_stay_on_the_device(flow):
    model = model_of(lambda m, x: m.on.cuda0(torch.sin, m.on.cuda0(torch.sin, x).view(x.shape[0], 1, 2)))
    assert placed(flow, model, "host", [randn(5, 2)], [randn(3, 2)], dynamic=[{0: 5}]).copies == [UP, DOWN]


def random_model(rng):
    steps = []
    for size in range(3, rng.randint(6, 11)):
        place = rng.choice(["cuda0", "cuda0", "cuda1", "host", "plain"])
        function = rng.choice(
            [torch.add, torch.mm, lambda x, _: x.sin(), lambda x, _: x.view(4).sin().view(2, 2)]
        )
        steps.append((place, function, rng.choices(range(size), k=2)))
    returned = [*rng.sample(range(len(steps) + 2), rng.randint(0, 2)), -1]

    def forward(m, x, y):
        values = [x, y, m.weight]
        for place, function, reads in steps:
            values.append(getattr(m.on, place)(function, *(values[read] for read in reads)))
        return [values[index] for index in returned]

    return model_of(forward)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PTEKIT_RANDOM_PROGRAMS", "8"))))
def test_random_graphs_are_sound_and_copy_no_more_than_executorch(seed):
    model, io = random_model(random.Random(seed)), ("host", "device")[seed % 2]
    placed(by_lower, model, io, [X, Y])
    ours = placed(by_standard_flow, model, io, [X, Y])
    skips = PropagateDeviceConfig(io == "device", io == "device", skip_h2d_for_constants=True)
    edge = to_edge_transform_and_lower(export(model, X, Y), partitioner=partitioners())
    theirs = Placement(edge.to_executorch(ExecutorchBackendConfig(propagate_device_config=skips)).buffer)
    assert len(ours.copies) <= len(theirs.copies)


def test_the_report_gives_each_transfer_its_bytes_and_cause():
    lowered = ptekit.lower(
        Function(lambda x: x.sin().cos()), (randn(2, 3),), "demo", {"target_device": "cuda:1"}
    )
    assert str(lowered.report).splitlines()[-4:-1] == [
        "transfers       2 per call",
        "  24 bytes, cpu to cuda:1: an input of the method, read by a delegate on cuda:1",
        "  24 bytes, cuda:1 to cpu: a result of a delegate on cuda:1, read by aten.cos.default on cpu",
    ]


def test_device_io_says_what_it_leaves_on_the_host():
    model = Function(lambda x, y: (x.sin(), y.cos()))
    assert ptekit.lower(model, (X, Y), DemoPartitioner("cuda"), io="device").report.warnings == [
        "input 1 of forward is on the host: no device delegate reads it",
        "output 1 of forward is on the host: no device delegate makes it",
    ]


def test_device_io_cannot_write_to_an_input():
    with pytest.raises(ptekit.PtekitError, match="writes to its input"):
        ptekit.lower(
            Function(lambda x: x.add_(x.sin()) * 2), (X.clone(),), DemoPartitioner("cuda"), io="device"
        )


def test_no_device_delegate_is_inside_control_flow():
    model = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, lambda y: y + y, (x.sin(),)).sin())
    lowered = ptekit.lower(model, (X,), DemoPartitioner("cuda"))
    assert len(lowered.report.partitions) == 2
    (reason,) = (item.reason for item in lowered.report.cpu_operators if item.operator == "cond")
    assert "plans branches in CPU memory" in reason
    Placement(lowered.buffer).assert_sound()
    assert_matches_eager(simulate, lowered.buffer, model, [X], [-X])
