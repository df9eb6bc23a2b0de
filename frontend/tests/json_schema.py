"""Validates JSON data against the keywords of JSON Schema that the manifest's schema uses."""

_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
_ANNOTATIONS = ("$schema", "$defs", "title", "description")


def violations(value, schema, root=None, path=""):
    """Lists the path and the keyword of each violation. An unknown keyword is an error."""
    root = root or schema
    found = []
    for keyword, rule in schema.items():
        if keyword in ("properties", "additionalProperties", "items", "$ref"):
            for key, item, inner in _parts(keyword, rule, value, root):
                found += violations(item, inner, root, f"{path}/{key}")
        elif keyword not in _ANNOTATIONS and not _holds(keyword, rule, value, root):
            found.append(f"{path}: {keyword}")
    return found


def _parts(keyword, rule, value, root):
    """Returns the key, the value and the schema of each part to which a keyword applies a schema."""
    if keyword == "$ref":
        return [("", value, root["$defs"][rule.removeprefix("#/$defs/")])]
    if keyword == "items":
        return [(index, item, rule) for index, item in enumerate(value)] if isinstance(value, list) else []
    if not isinstance(value, dict):
        return []
    if keyword == "properties":
        return [(key, item, rule[key]) for key, item in value.items() if key in rule]
    return [(key, item, rule) for key, item in value.items()]


def _holds(keyword, rule, value, root):
    if keyword in ("anyOf", "oneOf"):
        count = sum(not violations(value, option, root) for option in rule)
        return count == 1 if keyword == "oneOf" else count > 0
    tests = {
        "type": lambda: type(value) in _TYPES[rule],
        "const": lambda: value == rule,
        "enum": lambda: value in rule,
        "required": lambda: not isinstance(value, dict) or set(rule) <= value.keys(),
    }
    return tests[keyword]()
