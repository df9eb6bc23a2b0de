"""Lists the kernels and the delegates that programs need from a runtime."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import yaml
from executorch.exir import schema

from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.kernels.keys import ETKernelKey, ETKernelKeyOpArgMeta, dtype_name
from ptekit.exir_ext.kernels.library import CpuKernel, KernelLibrary
from ptekit.exir_ext.pte.checks import PlacedCheck, check_at, checks_in
from ptekit.exir_ext.pte.files import PteFile, steps

# The runtime's core has these operators, and those of `executorch_prim`, whatever kernels are linked.
_BUILT_IN = ("aten::sym_size.int", "aten::sym_numel", "aten::_local_scalar_dense")


def is_built_in(operator: str) -> bool:
    return operator.startswith("executorch_prim::") or operator in _BUILT_IN


@dataclass(frozen=True)
class Needs:
    """The kernels and the delegates that a runtime must have in order to run some programs."""

    # Maps each operator to the keys that it is called with. Operators and keys are both sorted.
    operators: dict[str, list[ETKernelKey]]
    # The ids of the delegates, sorted.
    delegates: list[str]

    @staticmethod
    def of_files(paths: Iterable[str | os.PathLike[str]], *, with_checks: bool = True) -> Needs:
        """Returns what these `.pte` files need.

        `with_checks` includes the calls by which the programs check their inputs, which a runtime needs too.
        """
        files = [PteFile.open(path) for path in paths]
        plans = []
        for file in files:
            for plan in file.program.execution_plan:
                left_out = [] if with_checks else checks_in(file, plan.name)
                plans.append((plan, left_out))
        return _needs_of(plans)

    @staticmethod
    def of_programs(programs: Iterable[schema.Program]) -> Needs:
        return _needs_of([(plan, []) for program in programs for plan in program.execution_plan])

    def served_by(self, library: KernelLibrary) -> dict[tuple[str, ETKernelKey], CpuKernel | None]:
        """Returns the library's kernel, or None, for each key of each operator that is not built in."""
        return {
            (name, key): library.find(name, key)
            for name, keys in self.operators.items()
            if not is_built_in(name)
            for key in keys
        }

    def check(self, library: KernelLibrary) -> None:
        """Raises an error that lists the calls for which a library has no kernel."""
        missing = [
            f"\n  {name} with the key {key.to_native_string()} ({describe_key(key)})"
            for (name, key), kernel in self.served_by(library).items()
            if kernel is None
        ]
        if missing:
            raise PtekitError(f"no kernel serves:{''.join(missing)}")

    def selected_operators_yaml(self) -> str:
        """Returns the text of the `selected_operators.yaml` that ExecuTorch's code generator reads."""
        flags = {"is_root_operator": True, "is_used_for_training": True, "include_all_overloads": False}
        return yaml.safe_dump(
            {
                "include_all_operators": False,
                "include_all_non_op_selectives": False,
                "operators": {name: dict(flags) for name in self.operators},
                "et_kernel_metadata": {
                    # The generator fails on the final slash in the key of a call with no tensors.
                    name: [key.to_native_string().removesuffix("/") for key in keys]
                    for name, keys in self.operators.items()
                },
                "kernel_metadata": {},
                "custom_classes": [],
                "build_features": [],
            }
        )


def _needs_of(plans: list[tuple[schema.ExecutionPlan, list[PlacedCheck]]]) -> Needs:
    """Returns what some methods need. Each method's plan is paired with the checks to leave out."""
    operators: dict[str, list[ETKernelKey]] = {}
    calls = {call for plan, checks in plans for call in _calls(plan, checks)}
    for name, key in sorted(calls, key=lambda call: (call[0], call[1].to_native_string())):
        operators.setdefault(name, []).append(key)
    return Needs(operators, sorted({delegate.id for plan, _ in plans for delegate in plan.delegates}))


def describe_key(key: ETKernelKey) -> str:
    """Returns a key for people to read, as in `Float[0,1] Long[0]`."""
    tensors = [f"{meta.dtype}[{','.join(map(str, meta.dim_order))}]" for meta in key.arg_meta]
    return " ".join(tensors) or "no tensors"


def _calls(plan: schema.ExecutionPlan, left_out: list[PlacedCheck]) -> set[tuple[str, ETKernelKey]]:
    """Returns the operator and the key of each kernel call in a method, apart from those of some checks."""
    calls = set()
    for number, step in enumerate(steps(plan)):
        if isinstance(step, schema.KernelCall) and not check_at(left_out, number):
            operator = plan.operators[step.op_index]
            values = (plan.values[index].val for index in step.args)
            tensors = (
                ETKernelKeyOpArgMeta("", dtype_name(value.scalar_type), tuple(value.dim_order))
                for value in values
                if isinstance(value, schema.Tensor)
            )
            name = f"{operator.name}.{operator.overload}" if operator.overload else operator.name
            calls.add((name, ETKernelKey(tuple(tensors))))
    return calls
