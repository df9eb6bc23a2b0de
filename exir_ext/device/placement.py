"""Gives every tensor a device, and inserts a copy wherever one is first needed on another.

This runs inside `to_executorch`: each node has a TensorSpec, and mutations are writes again.
"""

from collections import defaultdict
from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from ptekit.exir_ext.device.device import HOST, Device, target_device
from ptekit.exir_ext.device.transfers import TRANSFER
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.executorch_internals import DEVICE_RESIDENT, copy_operator, view_spec
from ptekit.exir_ext.graph.operators import (
    aten,
    aten_op,
    display_name,
    first_input,
    is_getitem,
    written_inputs,
)
from ptekit.exir_ext.torch_internals import is_contiguous
from ptekit.exir_ext.transforms.views import RESHAPES, sizes_argument

# On the placeholder of a constant's second home: the name of its first.
TWIN_OF = "ptekit_twin_of"

_SHAPE_READERS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def place_tensors(module: GraphModule, *, io_on_device: bool) -> None:
    for body in module.modules():
        if isinstance(body, GraphModule) and body is not module and _device_delegates(body):
            raise PtekitError(
                "a device delegate is inside control flow, which ExecuTorch plans in CPU memory"
            )
    if delegates := _device_delegates(module):
        _Placement(module, delegates, io_on_device).run()
        module.recompile()


def _device_delegates(module: GraphModule) -> dict[Node, Device]:
    calls = module.graph.find_nodes(op="call_function", target=executorch_call_delegate)
    devices = {call: target_device(getattr(module, call.args[0].target).compile_specs) for call in calls}
    return {call: device for call, device in devices.items() if not device.is_host}


class _Placement:
    """A view has no home of its own: it is made again over whichever copy of its base a reader needs."""

    def __init__(self, module: GraphModule, delegates: dict[Node, Device], io_on_device: bool) -> None:
        self._graph = module.graph
        self._delegates = delegates
        self._io_on_device = io_on_device
        self._nodes = list(self._graph.nodes)
        self._written = _written_in_place(self._nodes)
        # The tensor whose memory each view shows.
        self._bases: dict[Node, Node] = {}
        for node in filter(self._is_view, self._nodes):
            self._bases[node] = self._base(first_input(node))
        # Each tensor's up-to-date copies. The first is where it was made.
        self._copies: dict[Node, dict[Device, Node]] = {}
        self._views: dict[tuple[Node, Node], Node] = {}

    def run(self) -> None:
        # ExecuTorch's own pass has tagged whatever a device delegate reads.
        for node in self._nodes:
            _tag(node, HOST)
        readers = self._reading_devices()
        for node in self._nodes:
            if node in self._bases:
                continue
            if node.op == "placeholder":
                self._settle_placeholder(node, readers[node])
            elif is_getitem(node):
                self._settle(node, self._delegates.get(node.all_input_nodes[0], HOST))
            else:
                self._bring_inputs(node)
                self._settle(node, self._delegates.get(node, HOST))
        for view in reversed(self._bases):
            if not view.users:
                self._graph.erase_node(view)

    def _is_view(self, node: Node) -> bool:
        if node.target is memory.view:
            return True
        # The rest still copy. They can become true views if nothing writes to either side.
        return (
            aten_op(node) in RESHAPES
            and is_contiguous(first_input(node).meta["val"])
            and sizes_argument(node) is not None
            and self._written.isdisjoint((node, first_input(node)))
        )

    def _base(self, node: Node) -> Node:
        return self._bases.get(node, node)

    def _reading_devices(self) -> dict[Node, list[Device]]:
        """For each tensor, the devices that read it or a view of it, in order."""
        readers: dict[Node, list[Device]] = defaultdict(list)
        for node in self._nodes:
            if node not in self._bases and not self._reads_anywhere(node):
                for read in node.all_input_nodes:
                    readers[self._base(read)].append(self._delegates.get(node, HOST))
        return readers

    def _reads_anywhere(self, node: Node) -> bool:
        return aten_op(node) in _SHAPE_READERS or (node.op == "output" and self._io_on_device)

    def _settle(self, node: Node, device: Device) -> None:
        _tag(node, device)
        self._copies[node] = {device: node}

    def _settle_placeholder(self, node: Node, readers: list[Device]) -> None:
        spec, devices = node.meta.get("spec"), list(dict.fromkeys(readers))
        if not isinstance(spec, TensorSpec) or node in self._written:
            self._settle(node, HOST)
        elif not spec.const:
            on_devices = [device for device in devices if self._io_on_device and not device.is_host]
            self._settle(node, next(iter(on_devices), HOST))
        else:
            # A constant is loaded into the memory of each of its readers, so that no call copies it.
            self._settle(node, next(iter(devices), HOST))
            for device in devices[1:]:
                self._copies[node][device] = self._twin(node, device)
            for device, home in self._copies[node].items():
                home.meta[DEVICE_RESIDENT] = not device.is_host

    def _twin(self, constant: Node, device: Device) -> Node:
        with self._graph.inserting_after(constant):
            twin = self._graph.placeholder(f"{constant.name}_{device.type.name.lower()}_{device.index}")
        twin.target = twin.name
        twin.meta = {**constant.meta, **_fresh_meta(constant), TWIN_OF: constant.name}
        twin.meta["spec"].const = True
        _tag(twin, device)
        return twin

    def _bring_inputs(self, reader: Node) -> None:
        device = None if self._reads_anywhere(reader) else self._delegates.get(reader, HOST)
        written = written_inputs(reader)
        tensors = [read for read in reader.all_input_nodes if isinstance(read.meta.get("spec"), TensorSpec)]
        moved = {read: self._on(read, device, reader) for read in tensors}
        reader.args, reader.kwargs = map_arg((reader.args, reader.kwargs), lambda read: moved.get(read, read))
        # An output, and the result of a write in place, share the spec of what they read.
        specs = {id(old.meta["spec"]): new.meta["spec"] for old, new in moved.items()}
        if reader.op == "output":
            # The planner would take a view's spec for a tensor of its own, and move its base twice.
            views = {old: new for old, new in moved.items() if new.target is memory.view}
            specs |= {id(old.meta["spec"]): first_input(new).meta["spec"] for old, new in views.items()}
        if "spec" in reader.meta:
            reader.meta["spec"] = tree_map(lambda spec: specs.get(id(spec), spec), reader.meta["spec"])
        for base in map(self._base, written):
            self._copies[base] = {HOST: self._copies[base][HOST]}

    def _on(self, tensor: Node, device: Device | None, reader: Node) -> Node:
        """A node with the tensor's value on `device`; if that is None, wherever it was made."""
        base = self._base(tensor)
        copies = self._copies[base]
        device = device or next(iter(copies))
        # The runtime copies only between the host and a device, so two devices go through the host.
        for step in (HOST, device) if device not in copies else ():
            if step not in copies:
                source = next(iter(copies)) if step.is_host else HOST
                copies[step] = self._transfer(base, source, step, reader)
        return copies[device] if tensor is base else self._view(tensor, copies[device], device, reader)

    def _view(self, view: Node, base: Node, device: Device, reader: Node) -> Node:
        if device.is_host and base is self._bases[view]:
            return view
        if (view, base) not in self._views:
            sizes = view.args[1] if view.target is memory.view else sizes_argument(view)
            # ExecuTorch returns a host tensor as a copy, so that a caller can supply its memory.
            copies = device.is_host and reader.op == "output"
            with self._graph.inserting_before(reader):
                node = self._graph.call_function(
                    aten.view_copy.default if copies else memory.view, (base, sizes)
                )
            node.meta = _fresh_meta(view)
            if not copies:
                node.meta["spec"] = view_spec(base.meta["spec"], view.meta["val"].shape)
            self._views[view, base] = node
        return self._views[view, base]

    def _transfer(self, tensor: Node, source: Device, destination: Device, reader: Node) -> Node:
        with self._graph.inserting_before(reader):
            node = self._graph.call_function(
                copy_operator(to_host=destination.is_host), (self._copies[tensor][source],)
            )
        node.meta = _fresh_meta(tensor)
        _tag(node, destination)
        cause = f"{self._origin(tensor)}, {self._purpose(reader)}"
        node.meta[TRANSFER] = {
            "tensor": tensor.name,
            "source": str(source),
            "destination": str(destination),
            "cause": cause,
        }
        return node

    def _origin(self, tensor: Node) -> str:
        if tensor.op == "placeholder":
            return "state that the host updates" if tensor in self._written else "an input of the method"
        return f"a result of {self._name(tensor.all_input_nodes[0] if is_getitem(tensor) else tensor)}"

    def _purpose(self, reader: Node) -> str:
        return "returned by the method" if reader.op == "output" else f"read by {self._name(reader)}"

    def _name(self, call: Node) -> str:
        name = "a delegate" if call.target is executorch_call_delegate else display_name(aten_op(call))
        return f"{name} on {self._delegates.get(call, HOST)}"


def _written_in_place(nodes: list[Node]) -> set[Node]:
    """The tensors that some call writes to, and those that they are views of."""
    written: set[Node] = set()
    for node in reversed(nodes):
        written.update(written_inputs(node))
        if node in written and node.target is memory.view:
            written.add(first_input(node))
    # Their views too: a copy of one must be made when the program says, not when it is first read.
    for node in nodes:
        if node.target is memory.view and first_input(node) in written:
            written.add(node)
    return written


def _fresh_meta(like: Node) -> dict[str, Any]:
    value: torch.Tensor = like.meta["val"]
    return {"val": value, "tensor_meta": like.meta.get("tensor_meta"), "spec": TensorSpec.from_tensor(value)}


def _tag(node: Node, device: Device) -> None:
    if node.op != "output":
        for spec in tree_leaves(node.meta.get("spec")):
            if isinstance(spec, TensorSpec):
                spec.device, spec.device_index = device.type, device.index
