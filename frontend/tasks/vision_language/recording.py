"""Records what eager PyTorch computes from one tensor, as a graph that `torch.export` can trace.

Image processors and vision towers decide in Python on grids, masks and counts of images, which tracing cannot
follow. At one size of image those decisions are always the same. So the code is run once, and only the calls
that depend on the image are kept. All else becomes a constant. The caller must check the result on other
images.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import Graph, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class Replay(torch.nn.Module):
    """Repeats recorded calls on another tensor. Layers and weights keep their names in the model."""

    def __init__(self, model: torch.nn.Module, graph: Graph, constants: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.model = model
        self._graph = graph
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def replay(self, source: torch.Tensor) -> torch.Tensor:
        return Interpreter(self, graph=self._graph).run(source, enable_io_processing=False)


class Recorder(TorchFunctionMode):
    """Builds the graph of the calls that depend on `source`, while `recording` is active."""

    def __init__(self, model: torch.nn.Module, source: torch.Tensor) -> None:
        super().__init__()
        self._model = model
        self._graph = Graph()
        # The node of each tensor that depends on the source.
        self._nodes = WeakIdKeyDictionary({source: self._graph.placeholder("source")})
        self._weight_names: dict[torch.Tensor, str] = {
            weight: name for name, weight in model.named_parameters(prefix="model")
        }
        self._constants: dict[str, torch.Tensor] = {}
        self._is_in_layer = False
        # Results that this accepts are kept, for `graph_of` to search.
        self.may_be_output: Callable[[torch.Tensor], bool] = lambda _: False
        self._kept: list[tuple[torch.Tensor, Node]] = []
        # The height and width to which the source has been resampled, each time that it was.
        self.resampled_sizes: list[tuple[int, int]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._model.named_modules(prefix="model"):
                if type(module).__module__.startswith("torch.nn.") and not any(module.children()):
                    self._record_as_one_call(name, module, stack)
            stack.enter_context(self)
            yield

    def graph_of(self, values: torch.Tensor) -> tuple[Graph, dict[str, torch.Tensor]] | None:
        """Returns the graph and the constants that gave a tensor of these values, in whatever shape."""
        matches = [node for kept, node in self._kept if kept.flatten().equal(values.flatten())]
        if not matches:
            return None
        for node in list(reversed(self._graph.nodes)):
            if node is matches[-1]:
                break
            self._graph.erase_node(node)
        self._graph.output(matches[-1])
        used = {node.target for node in self._graph.nodes}
        return self._graph, {name: constant for name, constant in self._constants.items() if name in used}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self._is_in_layer or not self._depends(args, kwargs):
            return func(*args, **kwargs)
        if func is torch.Tensor.__getitem__:
            args = (args[0], _without_mask(args[1]))
        if func is torch.nn.functional.scaled_dot_product_attention and _hides_nothing(
            kwargs.get("attn_mask")
        ):
            kwargs["attn_mask"] = None
        if not self._depends(args, kwargs):
            return func(*args, **kwargs)

        name = func.__name__
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and args[0] not in self._nodes:
            # The constant must be the same for the next call, so a copy of it is written to.
            self._nodes[args[0]] = self._graph.call_function(torch.clone, (self._argument(args[0]),))
        result = func(*args, **kwargs)
        # A number or a list stays as it is in the calls that it goes on to.
        if is_in_place or any(map(torch.is_tensor, tree_leaves(result))):
            self._bind(result, self._graph.call_function(func, *self._arguments(args, kwargs)))
        if func is torch.nn.functional.interpolate and result.shape != args[0].shape:
            self.resampled_sizes.append(tuple(result.shape[-2:]))
        return result

    def _record_as_one_call(self, name: str, layer: torch.nn.Module, stack: ExitStack) -> None:
        """Keeps the call of one of PyTorch's own layers whole, so that reports and options can name it."""

        def enter(*_: object) -> None:
            self._is_in_layer = True

        def leave(_: object, args: Any, kwargs: Any, result: Any) -> None:
            if self._depends(args, kwargs):
                self._bind(result, self._graph.call_module(name, *self._arguments(args, kwargs)))
            self._is_in_layer = False

        stack.enter_context(layer.register_forward_pre_hook(enter))
        stack.enter_context(layer.register_forward_hook(leave, with_kwargs=True))

    def _depends(self, args: Any, kwargs: Any) -> bool:
        return any(torch.is_tensor(leaf) and leaf in self._nodes for leaf in tree_leaves((args, kwargs)))

    def _bind(self, result: Any, node: Node) -> None:
        if torch.is_tensor(result):
            self._nodes[result] = node
            if self.may_be_output(result):
                self._kept.append((result, node))
        elif isinstance(result, list | tuple):
            for number, item in enumerate(result):
                self._bind(item, self._graph.call_function(operator.getitem, (node, number)))

    def _arguments(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        others = map_aggregate((tuple(args[1:]), kwargs), self._argument_or_size)
        return (*map_aggregate(tuple(args[:1]), self._argument), *others[0]), dict(others[1])

    def _argument_or_size(self, value: Any) -> Any:
        """Makes a number of a constant that may serve as a size or an index."""
        is_scalar = torch.is_tensor(value) and value.dim() == 0 and value not in self._nodes
        return value.item() if is_scalar and not value.is_floating_point() else self._argument(value)

    def _argument(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        if value in self._nodes:
            return self._nodes[value]
        if value in self._weight_names:
            return self._graph.get_attr(self._weight_names[value])
        return self._graph.get_attr(self._constant_name(value))

    def _constant_name(self, value: torch.Tensor) -> str:
        for name, known in self._constants.items():
            if known.dtype == value.dtype and known.equal(value):
                return name
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value.detach().clone(memory_format=torch.contiguous_format)
        return name


def _without_mask(index: Any) -> Any:
    """Replaces a boolean index, whose result's size depends on data, with the places that it marks."""
    if not (torch.is_tensor(index) and index.dtype == torch.bool and index.dim()):
        return index
    return slice(None) if index.dim() == 1 and index.all() else index.nonzero(as_tuple=True)


def _hides_nothing(mask: torch.Tensor | None) -> bool:
    return mask is not None and bool(mask.all() if mask.dtype == torch.bool else not mask.any())
