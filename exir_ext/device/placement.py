"""Assigns each tensor a device, and inserts a copy where the tensor is first needed on another device.

This runs inside `to_executorch`, where each node has a TensorSpec and mutations are in-place calls again.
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

# A constant that several devices use has a replica on each further device. This meta key of a replica's
# placeholder holds the name of the original.
REPLICA_OF = "ptekit_replica_of"

_SHAPE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def place_tensors(module: GraphModule, *, io_on_device: bool) -> None:
    """Places the tensors of a graph that has device delegates. Any other graph is left as it is."""
    for body in module.modules():
        if isinstance(body, GraphModule) and body is not module and _device_delegates(body):
            raise PtekitError(
                "a device delegate is inside control flow, which ExecuTorch plans in CPU memory"
            )
    if delegates := _device_delegates(module):
        _Placement(module, delegates, io_on_device).run()
        module.recompile()


def _device_delegates(module: GraphModule) -> dict[Node, Device]:
    """Maps each call of a delegate that does not run on the host to its device."""
    calls = module.graph.find_nodes(op="call_function", target=executorch_call_delegate)
    devices = {call: target_device(getattr(module, call.args[0].target).compile_specs) for call in calls}
    return {call: device for call, device in devices.items() if not device.is_host}


class _Placement:
    """Places the tensors of one graph.

    A view has no device of its own. It is rebuilt over whichever copy of its base a user needs.
    """

    def __init__(self, module: GraphModule, delegates: dict[Node, Device], io_on_device: bool) -> None:
        self._graph = module.graph
        self._delegates = delegates
        self._io_on_device = io_on_device
        self._nodes = list(self._graph.nodes)
        self._written = _written_in_place(self._nodes)
        # Maps each view to the tensor that owns its memory.
        self._bases: dict[Node, Node] = {}
        for node in filter(self._is_view, self._nodes):
            self._bases[node] = self._base(first_input(node))
        # Holds each tensor's up-to-date copies, by device. The first is on the device that produced it.
        self._copies: dict[Node, dict[Device, Node]] = {}
        # Maps a view and a copy of its base to the view that was rebuilt over that copy.
        self._views: dict[tuple[Node, Node], Node] = {}

    def run(self) -> None:
        # ExecuTorch's own pass has already tagged the inputs of device delegates, so the tags are reset.
        for node in self._nodes:
            _tag(node, HOST)
        user_devices = self._devices_of_users()
        for node in self._nodes:
            if node in self._bases:
                continue
            if node.op == "placeholder":
                self._assign_placeholder(node, user_devices[node])
            elif is_getitem(node):
                self._assign(node, self._delegates.get(node.all_input_nodes[0], HOST))
            else:
                self._move_inputs(node)
                self._assign(node, self._delegates.get(node, HOST))
        for view in reversed(self._bases):
            if not view.users:
                self._graph.erase_node(view)

    def _is_view(self, node: Node) -> bool:
        if node.target is memory.view:
            return True
        # Other reshapes are copies at this stage. They can become true views if neither side is mutated.
        return (
            aten_op(node) in RESHAPES
            and is_contiguous(first_input(node).meta["val"])
            and sizes_argument(node) is not None
            and self._written.isdisjoint((node, first_input(node)))
        )

    def _base(self, node: Node) -> Node:
        return self._bases.get(node, node)

    def _devices_of_users(self) -> dict[Node, list[Device]]:
        """Maps each tensor to the devices that use it or a view of it, in order."""
        user_devices: dict[Node, list[Device]] = defaultdict(list)
        for node in self._nodes:
            if node not in self._bases and not self._accepts_any_device(node):
                for operand in node.all_input_nodes:
                    user_devices[self._base(operand)].append(self._delegates.get(node, HOST))
        return user_devices

    def _accepts_any_device(self, node: Node) -> bool:
        """Says whether a node can use its inputs on whichever device they are."""
        return aten_op(node) in _SHAPE_QUERIES or (node.op == "output" and self._io_on_device)

    def _assign(self, node: Node, device: Device) -> None:
        _tag(node, device)
        self._copies[node] = {device: node}

    def _assign_placeholder(self, node: Node, user_devices: list[Device]) -> None:
        spec = node.meta.get("spec")
        devices = list(dict.fromkeys(user_devices))
        if not isinstance(spec, TensorSpec) or node in self._written:
            self._assign(node, HOST)
        elif not spec.const:
            on_devices = [device for device in devices if self._io_on_device and not device.is_host]
            self._assign(node, next(iter(on_devices), HOST))
        else:
            # A constant is loaded into the memory of each device that uses it, so that no call copies it.
            self._assign(node, next(iter(devices), HOST))
            for device in devices[1:]:
                self._copies[node][device] = self._replicate(node, device)
            for device, placeholder in self._copies[node].items():
                placeholder.meta[DEVICE_RESIDENT] = not device.is_host

    def _replicate(self, constant: Node, device: Device) -> Node:
        with self._graph.inserting_after(constant):
            replica = self._graph.placeholder(f"{constant.name}_{device.type.name.lower()}_{device.index}")
        replica.target = replica.name
        replica.meta = {**constant.meta, **_fresh_meta(constant), REPLICA_OF: constant.name}
        replica.meta["spec"].const = True
        _tag(replica, device)
        return replica

    def _move_inputs(self, user: Node) -> None:
        """Replaces a node's inputs by their copies on the device where the node runs."""
        device = None if self._accepts_any_device(user) else self._delegates.get(user, HOST)
        written = written_inputs(user)
        tensors = [
            operand for operand in user.all_input_nodes if isinstance(operand.meta.get("spec"), TensorSpec)
        ]
        moved = {operand: self._tensor_on(operand, device, user) for operand in tensors}
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda operand: moved.get(operand, operand)
        )
        # An output, and the result of an in-place call, share the spec of their input.
        specs = {id(old.meta["spec"]): new.meta["spec"] for old, new in moved.items()}
        if user.op == "output":
            # The planner would take a view's spec for a tensor of its own, and move its base twice.
            views = {old: new for old, new in moved.items() if new.target is memory.view}
            specs |= {id(old.meta["spec"]): first_input(new).meta["spec"] for old, new in views.items()}
        if "spec" in user.meta:
            user.meta["spec"] = tree_map(lambda spec: specs.get(id(spec), spec), user.meta["spec"])
        # A mutation happens on the host, and makes the copies on devices stale.
        for base in map(self._base, written):
            self._copies[base] = {HOST: self._copies[base][HOST]}

    def _tensor_on(self, tensor: Node, device: Device | None, user: Node) -> Node:
        """Returns a node with the tensor's value on `device`, inserting copies before `user` if needed.

        If `device` is None, the tensor stays on the device that produced it.
        """
        base = self._base(tensor)
        copies = self._copies[base]
        device = device or next(iter(copies))
        # The runtime copies only between the host and a device, so two devices go through the host.
        if device not in copies and HOST not in copies:
            copies[HOST] = self._transfer(base, next(iter(copies)), HOST, user)
        if device not in copies:
            copies[device] = self._transfer(base, HOST, device, user)
        return copies[device] if tensor is base else self._view_over(tensor, copies[device], device, user)

    def _view_over(self, view: Node, base: Node, device: Device, user: Node) -> Node:
        """Returns a view as it is, or rebuilt over `base`, which is a copy of the view's own base."""
        if device.is_host and base is self._bases[view]:
            return view
        if (view, base) not in self._views:
            sizes = view.args[1] if view.target is memory.view else sizes_argument(view)
            # ExecuTorch returns a host tensor as a copy, so that a caller can supply its memory.
            must_copy = device.is_host and user.op == "output"
            target = aten.view_copy.default if must_copy else memory.view
            with self._graph.inserting_before(user):
                node = self._graph.call_function(target, (base, sizes))
            node.meta = _fresh_meta(view)
            if not must_copy:
                node.meta["spec"] = view_spec(base.meta["spec"], view.meta["val"].shape)
            self._views[view, base] = node
        return self._views[view, base]

    def _transfer(self, tensor: Node, source: Device, destination: Device, user: Node) -> Node:
        with self._graph.inserting_before(user):
            node = self._graph.call_function(
                copy_operator(to_host=destination.is_host), (self._copies[tensor][source],)
            )
        node.meta = _fresh_meta(tensor)
        _tag(node, destination)
        cause = f"{self._describe_producer(tensor)}, {self._describe_user(user)}"
        node.meta[TRANSFER] = {
            "tensor": tensor.name,
            "source": str(source),
            "destination": str(destination),
            "cause": cause,
        }
        return node

    def _describe_producer(self, tensor: Node) -> str:
        if tensor.op == "placeholder":
            return "state that the host updates" if tensor in self._written else "an input of the method"
        producer = tensor.all_input_nodes[0] if is_getitem(tensor) else tensor
        return f"a result of {self._describe_call(producer)}"

    def _describe_user(self, user: Node) -> str:
        return "returned by the method" if user.op == "output" else f"read by {self._describe_call(user)}"

    def _describe_call(self, call: Node) -> str:
        name = "a delegate" if call.target is executorch_call_delegate else display_name(aten_op(call))
        return f"{name} on {self._delegates.get(call, HOST)}"


def _written_in_place(nodes: list[Node]) -> set[Node]:
    """Returns the tensors that some call mutates, with their bases and their views."""
    written: set[Node] = set()
    for node in reversed(nodes):
        written.update(written_inputs(node))
        if node in written and node.target is memory.view:
            written.add(first_input(node))
    # Views count too: a copy of one must be made where the program has it, and not at its first use.
    for node in nodes:
        if node.target is memory.view and first_input(node) in written:
            written.add(node)
    return written


def _fresh_meta(like: Node) -> dict[str, Any]:
    """Returns the meta for a new node with the same type as another, and a TensorSpec of its own."""
    value: torch.Tensor = like.meta["val"]
    return {"val": value, "tensor_meta": like.meta.get("tensor_meta"), "spec": TensorSpec.from_tensor(value)}


def _tag(node: Node, device: Device) -> None:
    """Sets the device in the TensorSpecs of a node's results."""
    if node.op != "output":
        for spec in tree_leaves(node.meta.get("spec")):
            if isinstance(spec, TensorSpec):
                spec.device, spec.device_index = device.type, device.index
