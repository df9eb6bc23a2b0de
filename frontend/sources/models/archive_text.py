"""Checks the JSON of an exported program for text that PyTorch would run.

PyTorch evaluates sizes with SymPy, and imports the modules that a tree spec names. It also writes names, keys
and guards into Python source, unescaped, and calls any function that a node names. So each kind of text must
keep to the small grammar that an ordinary export uses.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._ops import HigherOrderOperator, OpOverload

# The keys of these JSON objects are the model's own names, and not fields of the schema.
_TABLES = (
    "tensor_values",
    "sym_int_values",
    "sym_bool_values",
    "sym_float_values",
    "custom_obj_values",
    "range_constraints",
    "treespec_namedtuple_fields",
    "as_string_to_argument",
)
# Text that matches this cannot end the string literal, or the line, that it is written into.
_QUOTABLE = re.compile(r"[^'\"\\\x00-\x1f]*")
_FUNCTIONS = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|lshift|rshift|and_|or_|xor|not_"
    r"|eq|ne|lt|le|gt|ge)"
    r"|math\.[a-z]\w*"
    r"|torch\.(_?sym_\w+|fx\.experimental\.sym_node\._?sym_\w+)"
    r"|torch\.fx\.experimental\.symbolic_shapes\.cast_symbool_to_symint_guardless"
    r"|torch\._functorch\.predispatch\.\w+"
    r"|torch\.(_C\._set_grad_enabled|amp\.autocast_mode\._(enter|exit)_autocast)"
    # This matches an operator of ExecuTorch's edge dialect.
    r"|#[\w.:]+"
)
# Each of these calls only graphs and operators of the same file.
_CONTROL_FLOW = (
    "associative_scan",
    "auto_functionalized",
    "auto_functionalized_v2",
    "cond",
    "flex_attention",
    "hints_wrapper",
    "invoke_subgraph",
    "map_impl",
    "out_dtype",
    "scan",
    "strict_mode",
    "while_loop",
    "with_effects",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
)
_OPENS_FILES = re.compile(r"torch\.ops\.(aten\.(from_file|save)|debugprims)\.")
_ARITHMETIC = (
    ast.Expression,
    ast.BinOp,
    ast.UnaryOp,
    ast.BoolOp,
    ast.Compare,
    ast.IfExp,
    ast.Tuple,
    ast.Name,
    ast.Load,
    ast.operator,
    ast.unaryop,
    ast.boolop,
    ast.cmpop,
)
# With no string among their arguments, SymPy's classes only compute.
_SIZE_FUNCTIONS = re.compile(r"[A-Z]\w*|floor|ceiling")
_GUARD_FUNCTIONS = re.compile(
    r"abs|min|max|int|float|bool|round|len|IsNonOverlappingAndDenseIndicator|cast_symbool_to_symint_guardless"
    r"|math\.[a-z]\w*|torch\._?sym_\w+"
)
_GUARD_METHODS = ("size", "stride", "storage_offset", "dim", "ndimension", "numel", "item", "is_integer")
_DEFAULT_FACTORIES = ("list", "dict", "set", "tuple", "int", "float")


class HoldsCode(Exception):
    """The file holds more than data. The message says what was found."""


def check_program(program: Any) -> None:
    """Raises `HoldsCode` if the parsed JSON of a program has text that could run as code."""
    _check(program, key="", parent="")


def _check(value: Any, key: str, parent: str) -> None:
    """Checks a JSON value, which is under the field `key` of an object under the field `parent`."""
    if key in ("as_string", "as_strings") and parent == "arg":
        # An operator's argument is written with `repr`.
        return
    if isinstance(value, list):
        for item in value:
            _check(item, key, parent)
    elif key == "metadata":
        _check_metadata(value)
    elif key in _CHECKS:
        _CHECKS[key](value)
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_quotable(name)
            _check(item, "" if key in _TABLES else name, key)
    elif isinstance(value, str):
        _check_quotable(value)


def _refuse(what: str, text: object) -> NoReturn:
    raise HoldsCode(f"it has the {what} {repr(text)[:120]}")


def _check_quotable(text: str) -> None:
    if not _QUOTABLE.fullmatch(text):
        _refuse("text", text)


def _check_name(name: str | None) -> None:
    if name and not name.isidentifier():
        _refuse("name", name)


def _check_metadata(metadata: dict[str, str]) -> None:
    """Checks a node's provenance, which Inductor copies into the comments of its kernels."""
    for key, text in metadata.items():
        if key not in ("stack_trace", "custom") and re.search(r"[\\\r\n]|'''|\"\"\"", text):
            _refuse("origin", text)


def _check_operator(name: str) -> None:
    if _FUNCTIONS.fullmatch(name):
        return
    if not re.fullmatch(r"torch\.ops(\.\w+){2,3}", name) or _OPENS_FILES.match(name):
        _refuse("call of", name)
    target: object = torch.ops
    for part in name.split(".")[2:]:
        target = getattr(target, part, None)
    is_control_flow = isinstance(target, HigherOrderOperator) and name.rpartition(".")[2] in _CONTROL_FLOW
    # An unknown operator passes, since PyTorch reports it clearly.
    if not (target is None or is_control_flow or isinstance(target, OpOverload)):
        _refuse("call of", name)


def _parse_expression(what: str, text: str) -> list[ast.AST]:
    """Returns every node of an expression's syntax tree. `what` names the kind of text in an error."""
    # SymPy joins lines before it parses, and a guard is written between double quotes.
    if re.search(r"[\x00-\x1f\"#\\]", text):
        _refuse(what, text)
    try:
        return list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        _refuse(what, text)


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float | None)


def _check_size(text: str) -> None:
    """Checks a symbolic size, such as `Mul(Integer(2), Symbol('s0', integer=True))` or `2*s0`."""
    nodes = _parse_expression("size", text)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    atoms = [call.args[0] for call in calls if ast.unparse(call.func) in ("Symbol", "Float") and call.args]
    for node in nodes:
        if isinstance(node, ast.Call):
            is_allowed = bool(_SIZE_FUNCTIONS.fullmatch(ast.unparse(node.func)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_allowed = node in atoms and bool(re.fullmatch(r"\w+|[-+.\de]+", node.value))
        else:
            is_allowed = _is_number(node) or isinstance(node, (*_ARITHMETIC, ast.keyword))
        if not is_allowed:
            _refuse("size", text)


def _check_guard(text: str) -> None:
    """Checks a guard, such as `L['x'].size()[0] % 2 == 0`."""
    nodes = _parse_expression("guard", text)
    keys = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    for node in nodes:
        if isinstance(node, ast.Call):
            is_method = isinstance(node.func, ast.Attribute) and node.func.attr in _GUARD_METHODS
            is_allowed = is_method or bool(_GUARD_FUNCTIONS.fullmatch(ast.unparse(node.func)))
        elif isinstance(node, ast.Attribute):
            # An attribute must belong to an input, or be one of the allowed functions.
            is_of_input = not node.attr.startswith("_") and ast.unparse(node).startswith("L[")
            is_function = node.attr == "is_integer" or _GUARD_FUNCTIONS.fullmatch(ast.unparse(node))
            is_allowed = is_of_input or bool(is_function)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_allowed = node in keys
        else:
            is_allowed = _is_number(node) or isinstance(node, (*_ARITHMETIC, ast.Subscript))
        if not is_allowed:
            _refuse("guard", text)


def _contexts(spec: dict[str, Any]) -> Iterator[Any]:
    """Yields the context of each container in a tree spec, such as a dict's keys.

    It refuses a context that would make PyTorch import a module.
    """
    context = spec["context"]
    if spec["type"] == "collections.defaultdict":
        module = context["default_factory_module"]
        factory = context["default_factory_name"]
        if module != "builtins" or factory not in _DEFAULT_FACTORIES:
            _refuse("defaultdict of", ".".join((module, factory)))
    elif isinstance(context, str) and spec["type"] != "collections.namedtuple":
        context = json.loads(context, object_hook=_refuse_enum)
    yield context
    for child in spec["children_spec"]:
        yield from _contexts(child)


def _refuse_enum(fields: dict[str, Any]) -> dict[str, Any]:
    if "__enum__" in fields:
        _refuse("key from the enum", fields.get("fqn"))
    return fields


def _check_output_spec(text: str) -> None:
    _, spec = json.loads(text)
    # Reading the contexts checks them. PyTorch writes no key of an output into source code.
    list(_contexts(spec))


def _check_input_spec(text: str) -> None:
    _, spec = json.loads(text)
    for context in _contexts(spec):
        _check_keys(context)
    # The first child holds the positional arguments, and the second the keyword arguments.
    for keywords in spec["children_spec"][1:]:
        _check(next(_contexts(keywords)), key="name", parent="")


def _check_keys(context: Any) -> None:
    if isinstance(context, str):
        _check_quotable(context)
    elif isinstance(context, dict):
        _check_keys([*context, *context.values()])
    elif isinstance(context, list):
        for item in context:
            _check_keys(item)


_CHECKS: dict[str, Callable[[Any], None]] = {
    "name": _check_name,
    "as_name": _check_name,
    "forward_arg_names": _check_name,
    "target": _check_operator,
    "as_operator": _check_operator,
    "expr_str": _check_size,
    "guards_code": _check_guard,
    "in_spec": _check_input_spec,
    "out_spec": _check_output_spec,
}
