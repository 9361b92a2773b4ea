"""Find the user's loaded modules, and the installed libraries that they import."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import attrs

from runner.runs import digests
from runner.system.installed import is_installed

_OUR_PACKAGES = ("runner", "runner_plugins", "runner_conf", "hydra_plugins.shrink_runner")


@attrs.frozen
class Library:
    """`folder` holds the distribution. The user's code may have put it on `sys.path`."""

    version: str
    folder: str


@attrs.frozen
class Code:
    """Source files by absolute path, and libraries by the name of their distribution."""

    files: set[str] = attrs.field(factory=set)
    libraries: dict[str, Library] = attrs.field(factory=dict)


def reached_from(
    names: Iterable[str], files: Iterable[str] = (), *, also_installed: bool = False
) -> Code:
    """Follow the imports of the user's modules, from dotted `names` and from source `files`.

    With `also_installed`, the packages of `names` count as the user's wherever they lie.
    """
    queue = list(names)
    own_packages = {name.partition(".")[0] for name in queue if also_installed}
    code = Code()
    for script in files:
        code.files.add(script)
        queue += digests.imports_in(Path(script), None)

    seen = set()
    for name in queue:
        for module_name, module in _modules_along(name):
            file = vars(module).get("__file__")
            if module_name in seen or not isinstance(file, str) or is_ours(file):
                continue
            seen.add(module_name)
            package = module_name.partition(".")[0]
            if package in sys.stdlib_module_names and is_installed(file):
                continue
            code.libraries.update(_libraries_of(package, tuple(sys.path)))
            if Path(file).is_file() and (package in own_packages or not is_installed(file)):
                code.files.add(str(Path(file).absolute()))
                queue += _imported_by(module, Path(file))
    return code


def modules_in(files: set[str]) -> list[str]:
    """Name the loaded modules that have these source files."""
    if not files:
        return []
    modules = list(sys.modules.items())
    return [
        name
        for name, module in modules
        if type(module) is ModuleType and vars(module).get("__file__") in files
    ]


def library_change(name: str, library: Library) -> str | None:
    for distribution in metadata.distributions(name=name, path=[*sys.path, library.folder]):
        if distribution.version == library.version:
            return None
        return f"{name} went from {library.version} to {distribution.version}"
    return f"{name} {library.version} is gone"


def is_ours(path: str) -> bool:
    """Whether a file belongs to this package, which may be installed from a working copy."""
    return path.startswith(_our_folders())


@cache
def _our_folders() -> tuple[str, ...]:
    folders: list[str] = []
    for name in _OUR_PACKAGES:
        spec = find_spec(name)
        if spec is not None:
            folders += spec.submodule_search_locations or []
    return tuple(str(Path(folder, "_")).removesuffix("_") for folder in folders)


def _modules_along(name: str) -> Iterator[tuple[str, ModuleType]]:
    """Yield the loaded packages and the loaded module on the way to a dotted name."""
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        module_name = ".".join(parts[:end])
        module = sys.modules.get(module_name)
        if isinstance(module, ModuleType):
            yield module_name, module


def _imported_by(module: ModuleType, file: Path) -> list[str]:
    """List what the source imports, and the modules that it got in other ways and keeps."""
    names = list(digests.imports_in(file, module.__package__))
    for value in list(vars(module).values()):
        # A package also has each loaded submodule as an attribute, whoever imported it.
        if type(value) is ModuleType and not value.__name__.startswith(f"{module.__name__}."):
            names.append(value.__name__)
    return names


@cache
def _libraries_of(package: str, search_path: tuple[str, ...]) -> dict[str, Library]:
    """Find the distributions of a package. A working copy has none: its files are compared."""
    libraries = {}
    for name in _distribution_names(package, search_path):
        distribution = metadata.distribution(name)
        folder = Path(str(distribution.locate_file(""))).absolute()
        is_working_copy = distribution.read_text("PKG-INFO") and not is_installed(f"{folder}/")
        if _holds(folder, package) and not is_working_copy:
            libraries[name] = Library(distribution.version, str(folder))
    return libraries


def _distribution_names(package: str, search_path: tuple[str, ...]) -> list[str]:
    """Name the distributions that may hold a package. Reading them all takes long, so is last."""
    folders = [entry for entry in search_path if _holds(Path(entry), package)]
    if next(iter(metadata.distributions(path=folders)), None) is None:
        return []
    # Only a namespace package, which has no `__init__.py`, is shared among distributions.
    regular = [entry for entry in folders if Path(entry, package, "__init__.py").is_file()]
    for namesake in metadata.distributions(name=package, path=regular):
        return [namesake.name]
    return _distributions(search_path).get(package, [])


def _holds(folder: Path, package: str) -> bool:
    return (folder / package).is_dir() or any(folder.glob(f"{package}.*"))


@cache
def _distributions(search_path: tuple[str, ...]) -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())
