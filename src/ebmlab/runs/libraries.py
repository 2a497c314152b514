"""Find the versions of the installed libraries that a run's code imports."""

import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from importlib.util import find_spec

# These configure, log or show, so an upgrade of one changes no result.
_NOT_COMPUTING = {
    *("hydra", "omegaconf", "pydantic", "pydantic_core", "yaml", "rootutils", "typing_extensions"),
    *("wandb", "tensorboard", "tensorboardX", "matplotlib", "seaborn", "rich", "tqdm"),
    *("filelock", "requests", "huggingface_hub", "lightning_utilities", "pytest", "setuptools"),
}
# Looking up any other name that differs from its distribution's means reading every installed package.
_DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow"}


def versions_of(package: str) -> dict[str, str]:
    """Return the version of each distribution that provides a top-level package, if it affects results."""
    if package in sys.stdlib_module_names or package in _NOT_COMPUTING:
        return {}
    return _versions(package, tuple(sys.path))


@cache
def _versions(package: str, search_path: tuple[str, ...]) -> dict[str, str]:
    """Look a package up once for each `search_path`. A process keeps running the version that it loaded."""
    name = _DISTRIBUTIONS.get(package, package)
    try:
        found = {name: version(name)}
    except PackageNotFoundError:
        names = _distributions(search_path).get(package, []) if find_spec(package) else []
        found = {name: version(name) for name in names}
    # A local suffix such as +cu130 names the build, and not another release.
    return {name.replace("_", "-").lower(): text.partition("+")[0] for name, text in found.items() if text}


@cache
def _distributions(search_path: tuple[str, ...]) -> dict[str, list[str]]:
    return dict(packages_distributions())
