"""Import hooks with which a new process imports the user's modules as the caller did.

A module comes from the same file, and its asserts are rewritten if pytest rewrote them in the
caller. Under `--import-mode=importlib`, `sys.path` alone would not find the files.
"""

import ast
import hashlib
import marshal
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from conformance.testing.internals import rewrite_asserts, rewrites_asserts
from conformance.testing.shapes import attributes_of

_LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


@dataclass(frozen=True)
class Source:
    """Where the caller found a module, and whether pytest rewrote its asserts."""

    # None for a package that has no `__init__.py`.
    file: str | None
    package_path: list[str] | None
    is_rewritten: bool = False


def users_file(spec: ModuleSpec) -> str | None:
    """Return the module's source file, or None if the module is a library's or has no source."""
    is_source = isinstance(spec.loader, SourceFileLoader) or rewrites_asserts(spec.loader)
    file = spec.origin or ""
    is_installed = file.startswith(_LIBRARY_FOLDERS) or "-packages/" in file
    return (
        file if is_source and not is_installed and not spec.name.startswith("tcpreduce") else None
    )


def is_test_file(spec: ModuleSpec, file: str) -> bool:
    name = file.rpartition("/")[2]
    return name == "conftest.py" or (rewrites_asserts(spec.loader) and "test" in name)


# The cached result of `_source_of` for each name, with the module that it is valid for.
_sources: dict[str, tuple[object, Source | None]] = {}


def _source_of(module: object) -> Source | None:
    with suppress(AttributeError):
        spec = attributes_of(module).get("__spec__")
        is_rewritten = rewrites_asserts(spec.loader)
        if is_rewritten or users_file(spec):
            path = spec.submodule_search_locations
            return Source(spec.origin, path and list(path), is_rewritten)
    return None


def loaded_sources() -> dict[str, Source]:
    """Return the sources of the user's and the rewritten modules, and of their packages."""
    modules, sources = sys.modules.copy(), {}
    for name, module in modules.items():
        if name not in _sources or _sources[name][0] is not module:
            _sources[name] = module, _source_of(module)
        if source := _sources[name][1]:
            sources[name] = source
    for name in list(sources):
        while (name := name.rpartition(".")[0]) and name not in sources:
            if getattr(modules.get(name), "__file__", None) is None:
                sources[name] = Source(None, list(getattr(modules.get(name), "__path__", [])))
    return sources


class SourceFinder:
    """A finder for `sys.meta_path` that loads each module from its `Source`.

    Rewritten code is kept in the folder `cache`, so that later ranks need not rewrite it again.
    """

    def __init__(self, sources: Mapping[str, Source], cache: str) -> None:
        self._sources = sources
        self._cache = Path(cache)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        if source.file is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = source.package_path
            return spec if source.package_path else PathFinder.find_spec(name, path) or spec
        loader = (
            _RewritingLoader(name, source.file, self._cache)
            if source.is_rewritten
            else SourceFileLoader(name, source.file)
        )
        return spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=source.package_path
        )


Context = Callable[[], AbstractContextManager[object]]


class AroundImport:
    """A finder for `sys.meta_path` that runs each named module inside its context manager."""

    def __init__(self, contexts: Mapping[str, Context]) -> None:
        self._contexts = contexts

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._contexts:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _ContextLoader(spec, self._contexts[name])
                    return spec
        return None


def after_import(functions: Mapping[str, Callable[[], object]]) -> None:
    """Arrange to call each named module's function as soon as that module has been imported."""

    @contextmanager
    def then_call(name: str) -> Iterator[None]:
        yield
        functions[name]()

    sys.meta_path.insert(0, AroundImport({name: partial(then_call, name) for name in functions}))


class _ContextLoader(Loader):
    """Runs a module inside a context manager, and leaves the module with its real loader."""

    def __init__(self, spec: ModuleSpec, context: Context) -> None:
        self._spec, self._context = spec, context
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        # A namespace package has no loader.
        return self._loader.create_module(spec) if self._loader else None

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        with self._context():
            if self._loader:
                self._loader.exec_module(module)


class _RewritingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, cache: Path) -> None:
        super().__init__(name, path)
        self._cache = cache

    def get_code(self, fullname: str) -> CodeType:
        text = self.get_data(self.path)
        cached = self._cache / hashlib.sha256(os.fsencode(self.path) + text).hexdigest()
        with suppress(FileNotFoundError):
            code: CodeType = marshal.loads(cached.read_bytes())
            return code
        tree = ast.parse(text, self.path)
        rewrite_asserts(tree, text, self.path)
        code = compile(tree, self.path, "exec", dont_inherit=True)
        # Write and then rename, so that another rank never reads half a file.
        with suppress(OSError):
            draft = cached.with_suffix(f".{os.getpid()}")
            draft.write_bytes(marshal.dumps(code))
            draft.replace(cached)
        return code
