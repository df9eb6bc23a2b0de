"""The rewrite rules. Importing this package imports every module in it, and each registers its own rules."""

from importlib import import_module
from pkgutil import iter_modules

for _name in sorted(module.name for module in iter_modules(__path__)):
    import_module(f"{__name__}.{_name}")
