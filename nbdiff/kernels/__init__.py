"""The ops. A family's module holds its rules for shapes, tangents and batches; an op's module holds the rest."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
