"""Writes a listing as a Python script, and runs such scripts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch

from ptekit.frontend.conformance.cases import Case
from ptekit.frontend.conformance.generated_code import execute
from ptekit.frontend.conformance.settings import Settings
from ptekit.frontend.conformance.shrinking.listing import Listing, Value
from ptekit.frontend.conformance.shrinking.transcribing import code_of

# The standard modules whose functions a graph may call on sizes.
_SIZE_MODULES = ("math", "operator")


@dataclass(frozen=True)
class Script:
    """Source that defines `Model` and `calls`, with the recorded tensors that it refers to."""

    source: str
    recorded: Mapping[str, torch.Tensor]

    @classmethod
    def of(cls, listing: Listing) -> Self:
        source = _source(listing, lambda value: f'recorded["{value.key}"].clone()')
        return cls(source, {value.key: value.recorded for value in listing.values if not value.code})

    def case(self) -> Case:
        with torch.random.fork_rng(devices=[]):
            scope = execute(self.source, "<shrunk case>", __name__="shrunk_case", recorded=self.recorded)
            return Case(scope["Model"]().eval(), scope["calls"])


@torch.no_grad()
def results_of_lines(listing: Listing) -> list[dict[str, torch.Tensor]]:
    """Runs a listing in eager PyTorch, and returns the tensor that each line gives in each call."""
    names = [line.name for line in listing.lines if line.is_tensor]
    case = Script.of(replace(listing, outputs=names)).case()
    results = []
    for arguments in case.calls:
        returned = case.model(*arguments)
        tensors = returned if isinstance(returned, tuple) else [returned]
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        results.append(dict(zip(names, copies, strict=True)))
    return results


def reproducer(listing: Listing, settings: Settings) -> str:
    """Returns a script that needs no other file, and checks the listing as a conformance run would."""
    given = {name: value for name, value in asdict(settings).items() if value not in (None, {})}
    keywords = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items())
    return f"{_source(listing, _literal)}ptekit.assert_conforms(Model().eval(), calls, {keywords})\n"


def random_like(tensor: torch.Tensor, *, same_range: bool) -> str | None:
    """Returns an expression for a random tensor with this shape and dtype, and these signs or this range."""
    shape = tuple(tensor.shape)
    sizes = ", ".join(map(str, shape)) or "()"
    dtype = "" if tensor.dtype in (torch.float32, torch.int64) else f", dtype={tensor.dtype}"
    if tensor.dtype == torch.bool:
        return f"torch.rand({sizes}) < 0.5"
    if not tensor.numel() or tensor.is_complex():
        return None
    low, high = (end.item() for end in tensor.aminmax())
    if not tensor.is_floating_point():
        return f"torch.randint({low}, {high + 1}, {shape}{dtype})"
    if not same_range:
        return f"torch.{'randn' if low < 0 else 'rand'}({sizes}{dtype})"
    return (
        f"torch.empty({sizes}{dtype}).uniform_({low:.3g}, {high:.3g})" if math.isfinite(high - low) else None
    )


def _literal(value: Value) -> str:
    tensor = value.recorded
    return (
        f"torch.tensor({code_of(tensor.flatten().tolist())}, dtype={tensor.dtype}).view({list(tensor.shape)})"
    )


def _source(listing: Listing, spell_recorded: Callable[[Value], str]) -> str:
    def spell(value: Value) -> str:
        return value.code or spell_recorded(value)

    templates = "".join(line.template for line in listing.lines)
    lines = [f"import {module}" for module in _SIZE_MODULES if f"{module}." in templates]
    lines += ["import ptekit", "import torch", "", "aten = torch.ops.aten", "torch.manual_seed(0)", "", ""]
    lines.append("class Model(torch.nn.Module):")
    if listing.weights:
        lines += ["    def __init__(self):", "        super().__init__()"]
        for number, value in enumerate(listing.weights.values()):
            lines.append(f'        self.register_buffer("w{number}", {spell(value)})')
        lines.append("")
    lines += [f"    {line}" for line in _forward(listing)]
    lines += ["", "", "calls = ["]
    lines += [f"    {_tuple(list(map(spell, call.values())))}," for call in listing.calls]
    lines.append("]")
    return "".join(f"{line}\n" for line in lines)


def _forward(listing: Listing) -> list[str]:
    inputs = {name: f"x{number}" for number, name in enumerate(listing.calls[0])}
    names = inputs | {name: f"self.w{number}" for number, name in enumerate(listing.weights)}
    names |= {line.name: f"t{number}" for number, line in enumerate(listing.lines)}
    body = [f"{names[line.name]} = {line.template.format_map(names)}" for line in listing.lines]
    body += [f"{names[target]}.copy_({names[name]})" for target, name in listing.updates.items()]
    body.append(f"return {', '.join(names[name] for name in listing.outputs)}")
    return [f"def forward({', '.join(['self', *inputs.values()])}):", *(f"    {line}" for line in body)]


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
