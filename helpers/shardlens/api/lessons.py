"""Write the course's notebooks to a folder, for those who have the package but not the checkout."""

import os
from pathlib import Path

from shardlens.model.errors import ShardlensError

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the notebooks inside the package; in a checkout they lie beside it.
_PLACES = (_PACKAGE / "notebooks", _PACKAGE.parent.parent / "notebooks")


def write_lessons(folder: str | os.PathLike[str]) -> tuple[list[Path], list[Path]]:
    """Returns the notebooks that were written, and those that were already there and are left as they were."""
    lessons = next((found for place in _PLACES if (found := sorted(place.glob("[0-9][0-9]_*.ipynb")))), None)
    if lessons is None:
        raise ShardlensError(
            "This copy of shardlens came with a single Colab notebook, and holds no others. "
            "Install the package from the workbook's checkout or repository."
        )
    destination = Path(folder).expanduser()
    written: list[Path] = []
    kept: list[Path] = []
    try:
        destination.mkdir(parents=True, exist_ok=True)
        for lesson in lessons:
            path = destination / lesson.name
            (written if _create(path, lesson.read_bytes()) else kept).append(path)
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise ShardlensError(
            f"Cannot write the lessons to {str(destination)!r}: {cause}. Name another folder."
        ) from None
    return written, kept


def _create(path: Path, content: bytes) -> bool:
    try:
        stream = path.open("xb")
    except FileExistsError:
        return False
    try:
        with stream:
            stream.write(content)
    except BaseException:
        path.unlink()  # Half a notebook would be kept as the learner's own the next time.
        raise
    return True
