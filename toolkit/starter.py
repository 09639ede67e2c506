"""The files that users copy and edit: recipes, presets and accelerate configs."""

import shutil
from pathlib import Path

from toolkit.errors import UsageError

FOLDERS = ("recipes", "accelerate_configs")


def write_starter(destination: Path) -> tuple[int, list[Path]]:
    """Returns how many files were written, and those that were already there with other content."""
    package = Path(__file__).parent
    home = package if (package / FOLDERS[0]).is_dir() else package.parent  # In a checkout they lie beside the package.
    sources = [path for name in FOLDERS for path in (home / name).rglob("*") if path.suffix in (".py", ".yaml", ".sh")]
    written, kept = 0, []
    for source in sorted(sources):
        target = destination / source.relative_to(home)
        try:
            if not (target.exists() or target.is_symlink()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
                written += 1
            elif not target.is_file() or target.read_bytes() != source.read_bytes():
                kept.append(target)
        except OSError as error:
            raise UsageError(f"{target} cannot be written: {error.strerror}. Name another folder.") from None
    return written, kept
