"""How a method is called, and the checks on its inputs that the runtime leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.graph.axes import InputAxes, domain_of
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged
from ptekit.exir_ext.pte.records import as_record, read_record
from ptekit.frontend.inspection.findings import Method, Value
from ptekit.frontend.interface.structure import Structure

KEY = "ptekit_signatures_v1"
# An input's position, an axis, and `scale * size + offset` of one of the method's sizes, by its number.
Link = tuple[int, int, int, int, int]


@dataclass(frozen=True)
class Signature:
    # Those that the example gave by position come first.
    parameters: Mapping[str, Structure]
    result: Structure
    # The least and the most of each dynamic size. None if only the file's bounds are known.
    spans: Sequence[tuple[int, int]] | None = None
    links: Sequence[Link] = ()
    # By position: the inputs that are no tensors, as they were traced.
    constants: Mapping[int, Any] | None = None
    # The positions of the inputs that it writes to.
    changed: Sequence[int] = ()

    @classmethod
    def of(cls, program: ExportedProgram, functional: ExportedProgram) -> Self:
        """Only the functional copy of a program says which inputs it writes to."""
        args, kwargs = Structure.of(program.call_spec.in_spec).children
        recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
        names = [name for name in recorded if name not in kwargs.keys][: len(args.children)]
        names += [f"input_{at}" for at in range(len(names), len(args.children))]
        parameters = dict(
            zip([*names, *map(str, kwargs.keys)], [*args.children, *kwargs.children], strict=True)
        )
        spans = domain_of(program).spans
        links: list[Link] = []
        for axis in InputAxes(program):
            # PyTorch allows an input's size no other form.
            offset, term = axis.formula.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            number = list(spans).index(symbol) if symbol in spans else -1
            links.append((axis.position, axis.number, number, int(scale), int(offset)))
        given = [
            spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
        ]
        constants = {at: arg.value for at, arg in enumerate(given) if isinstance(arg, ConstantArgument)}
        written = set(functional.graph_signature.user_inputs_to_mutate.values())
        changed = [
            at
            for at, name in enumerate(functional.graph_signature.user_inputs)
            if isinstance(name, str) and name in written
        ]
        return cls(
            parameters,
            Structure.of(program.call_spec.out_spec),
            list(spans.values()),
            links,
            constants,
            changed,
        )

    @classmethod
    def stored_in(cls, file: PteFile, method: Method) -> Self:
        """Without a record, it takes tensors by position, and gives one or a tuple."""

        def parse(data: Any) -> Any:
            if method.name not in data:
                return None
            parameters, result, spans, links, constants, changed = data[method.name]
            return cls(
                {name: Structure.from_json(each) for name, each in parameters.items()},
                Structure.from_json(result),
                [(int(low), int(high)) for low, high in spans],
                [
                    (int(at), int(axis), range(-1, len(spans)).index(size) - 1, int(scale) or 1, int(offset))
                    for at, axis, size, scale, offset in links
                ],
                {int(at): value for at, value in constants.items()},
                [range(len(method.inputs)).index(at) for at in changed],
            )

        found: Self | None = read_record(file, KEY, "signatures", parse)
        if found:
            if len(found.input_names) != len(method.inputs) or len(found.result.paths("")) > len(
                method.outputs
            ):
                raise Damaged(f"its record of signatures does not match {method.name}")
            return found
        count = len(method.outputs)
        several = Structure("builtins:tuple", list(range(count)), [Structure()] * count)
        return cls(
            {f"input_{at}": Structure() for at in range(len(method.inputs))},
            Structure() if count == 1 else several,
        )

    def as_json(self) -> Any:
        parameters = {name: each.as_json() for name, each in self.parameters.items()}
        return [parameters, self.result.as_json(), self.spans, self.links, self.constants, self.changed]

    @property
    def input_names(self) -> list[str]:
        return [path for name, each in self.parameters.items() for path in each.paths(name)]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.parameters, args, strict=False))
        if len(args) + len(kwargs) != len(self.parameters) or {*given, *kwargs} != set(self.parameters):
            got = ", ".join([*["a value"] * len(args), *(f"{name}=" for name in kwargs)]) or "nothing"
            raise UsageError(f"the program takes ({', '.join(self.parameters)}), and was given {got}")
        given |= kwargs
        return [leaf for name, each in self.parameters.items() for leaf in each.leaves(given[name], name)]

    def checked(self, leaves: Sequence[Any], method: Method) -> list[Any]:
        """As the runtime takes them."""
        sizes: dict[int, tuple[int, str]] = {}
        inputs = []
        for at, (name, leaf, value) in enumerate(zip(self.input_names, leaves, method.inputs, strict=True)):
            if value.shape is None:
                if self.constants and at in self.constants and not _is_same(leaf, self.constants[at]):
                    raise UsageError(f"input {name} is fixed at {self.constants[at]!r}, as it was traced")
                inputs.append(leaf)
                continue
            inputs.append(tensor := _as_tensor(leaf, name, value))
            links = {link[1]: link[2:] for link in self.links if link[0] == at}
            for axis, (size, most) in enumerate(zip(tensor.shape, value.shape, strict=True)):
                is_free = axis in links or (value.is_dynamic and self.spans is None)
                if not (1 <= size <= most if is_free else size == most):
                    wanted = f"from 1 to {most}" if is_free else str(most)
                    raise UsageError(
                        f"input {name} has the shape {list(tensor.shape)}, and axis {axis} must be {wanted}"
                    )
                if axis in links and links[axis][0] >= 0:
                    self._check_link(f"axis {axis} of input {name}", size, *links[axis], sizes)
        return inputs

    def _check_link(
        self, where: str, size: int, number: int, scale: int, offset: int, sizes: dict[int, tuple[int, str]]
    ) -> None:
        (own, rest), (low, high) = divmod(size - offset, scale), (self.spans or [])[number]
        # Tracing gives 2 as the least of a range that starts lower. An export is checked at 1 too.
        if rest or not (1 if low <= 2 else low) <= own <= high:
            steps = f", in steps of {scale}" * (scale > 1)
            raise UsageError(
                f"{where} is {size}, and must be "
                f"from {scale * low + offset} to {scale * high + offset}{steps}"
            )
        other, there = sizes.setdefault(number, (own, where))
        if other != own:
            raise UsageError(f"{where} is {size}, and must be {scale * other + offset} to match {there}")


def as_named_data(
    methods: Mapping[str, ExportedProgram], functional: Mapping[str, ExportedProgram]
) -> dict[str, bytes]:
    return as_record(
        KEY, {name: Signature.of(program, functional[name]).as_json() for name, program in methods.items()}
    )


def _is_same(given: Any, traced: Any) -> bool:
    return isinstance(given, int | float | str | None) and given == traced


def _as_tensor(leaf: Any, name: str, value: Value) -> torch.Tensor:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        leaf = torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C"))
    if not isinstance(leaf, torch.Tensor):
        raise UsageError(
            f"input {name} must be a tensor of {value.type}{value.shape}, and not a {type(leaf).__name__}"
        )
    if dtype_name(leaf.dtype) != value.type or leaf.dim() != len(value.shape or ()):
        got = f"{dtype_name(leaf.dtype)}{list(leaf.shape)}"
        raise UsageError(
            f"input {name} is {got}, and must be {value.type}{value.shape}{' at most' * value.is_dynamic}"
        )
    return leaf.detach().cpu().clone(memory_format=torch.contiguous_format)
