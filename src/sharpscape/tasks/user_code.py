"""Importing a user's function by its name, and hashing the code that it depends on."""

import ast
import importlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.storage.hashing import compute_file_sha256, compute_fingerprint

_digests_at_import: dict[str, str] = {}  # by module name


def find_function(name: str, base_directory: Path) -> Callable[..., Any]:
    """Import `module:function` or `path/file.py:function`.

    A module is searched for in `base_directory`, the working directory and the installed packages.
    """
    module = _import_module(name, base_directory)
    function_name = name.rpartition(":")[2]
    function = getattr(module, function_name, None)
    if not callable(function):
        public_names = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        suggestion = format_suggestion(function_name, public_names)
        raise InputError(f"{module.__name__} has no function {function_name!r}; {suggestion}")
    return function


def compute_source_digest(name: str, base_directory: Path) -> str:
    """Hash a function's module and all that it imports, except other installed packages.

    If any of those files has changed since it was imported, all are evicted from `sys.modules`, so that the
    code in memory is always the code that was hashed. The digest is part of run IDs.
    """
    digests = _hash_imported_modules(_import_module(name, base_directory).__name__)
    if any(_digests_at_import.setdefault(module, digest) != digest for module, digest in digests.items()):
        for module in digests:
            sys.modules.pop(module, None)
        _digests_at_import.update(digests)
    return compute_fingerprint(digests)


def _hash_imported_modules(root_module: str) -> dict[str, str]:
    root_package = root_module.partition(".")[0]
    library_directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]

    def is_installed(package: str) -> bool:
        if package == "sharpscape":
            return True
        path = _find_module_path(package)
        return path is not None and any(map(path.is_relative_to, library_directories))

    pending = [root_module]
    visited = {root_module}
    digests = {}
    while pending:
        module = pending.pop()
        package = module.partition(".")[0]
        if package != root_package and is_installed(package):
            continue
        path = _find_module_path(module)
        if path is None:
            continue
        digests[module] = compute_file_sha256(path)
        dependencies = {package}
        if path.suffix == ".py":
            dependencies.update(_iterate_imported_names(path, module))
        pending += dependencies - visited
        visited |= dependencies
    return digests


def _import_module(name: str, base_directory: Path) -> ModuleType:
    module_name = name.rpartition(":")[0]
    directory = base_directory
    if module_name.endswith(".py"):
        path = base_directory / module_name.replace("\\", "/")
        directory = path.parent
        module_name = path.stem
    search_paths = map(str, (directory.resolve(), Path.cwd()))
    sys.path[:0] = [search_path for search_path in search_paths if search_path not in sys.path]
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"cannot import {name!r} from {directory.resolve()}: {error}") from None
    expected_path = directory / f"{module_name}.py"
    actual_path = getattr(module, "__file__", None)
    if expected_path.is_file() and Path(actual_path or "").resolve() != expected_path.resolve():
        raise InputError(
            f"{expected_path} has the name of another module ({actual_path or 'built in'}); rename it"
        )
    return module


def _find_module_spec(module: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this never executes the module's parent."""
    parent, _, name = module.rpartition(".")
    if not parent or parent in sys.modules:
        return importlib.util.find_spec(module)
    parent_spec = _find_module_spec(parent)
    if parent_spec is None or not parent_spec.submodule_search_locations:
        return None
    return PathFinder.find_spec(name, list(parent_spec.submodule_search_locations))


def _find_module_path(module: str) -> Path | None:
    try:
        spec = _find_module_spec(module)
    except ImportError, ValueError, AttributeError:  # an imported name may not be a module
        return None
    if spec is None or not spec.has_location or not spec.origin:
        return None
    return Path(spec.origin)


def _iterate_imported_names(path: Path, module: str) -> Iterator[str]:
    """Yield the absolute name of everything that the file imports and that may be a module."""
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    package_depth = len(package.split(".")) if package else 0
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package_depth:
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield parent
            yield from (f"{parent}.{alias.name}" for alias in node.names)
