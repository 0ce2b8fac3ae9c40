"""The ways of learning. A file in here that registers a recipe is a choice for HybridGRPO's ``learn_from``."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
