"""The presets and sweeps that come with the package, by name."""

from pathlib import Path

_SWEEPS = "sweeps/"


def presets() -> dict[str, Path]:
    return {name: path for name, path in _files().items() if not name.startswith(_SWEEPS)}


def sweeps() -> dict[str, Path]:
    return {name.removeprefix(_SWEEPS): path for name, path in _files().items() if name.startswith(_SWEEPS)}


def _files() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel has them inside the package, and a checkout beside it.
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    found = {path.relative_to(root).with_suffix("").as_posix(): path for path in root.rglob("*.yaml")}
    return {name: found[name] for name in sorted(found, key=lambda name: ("/" in name, name))}
