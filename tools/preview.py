"""Print a lesson with its stored outputs, and lay its pictures on sheets: `python -m tools.preview NN FOLDER`."""

import base64
import io
import sys
from pathlib import Path

import nbformat
from PIL import Image

from tools.lessons import NOTEBOOKS, lesson_names

_WIDTH, _HEIGHT, _GAP = 900, 1500, 12


def sheets(pictures: list[Image.Image]) -> list[Image.Image]:
    """Two columns a sheet, at about the size that a notebook shows."""
    pages, column, top = [], 1, _HEIGHT
    for picture in pictures:
        picture.thumbnail((min(_WIDTH, picture.width * 0.55), _HEIGHT))
        if top + picture.height > _HEIGHT:
            column, top = 1 - column, 0
            if column == 0:
                pages.append(Image.new("RGB", (2 * _WIDTH + _GAP, _HEIGHT), "gray"))
        pages[-1].paste(picture, (column * (_WIDTH + _GAP), top))
        top += picture.height + _GAP
    return pages


def main(prefix: str, folder: str) -> None:
    name = lesson_names([prefix])[0]
    pictures = []
    for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells:
        print(cell.source if cell.cell_type == "markdown" else f"```python\n{cell.source}\n```")
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "image/png" in data:
                pictures.append(Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB"))
                print(f"  | [picture {len(pictures)}]")
            print(*(f"  | {line}" for line in output.get("text", data.get("text/plain", "")).splitlines()), sep="\n")
        print()
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, sheet in enumerate(sheets(pictures), 1):
        sheet.save(path := Path(folder) / f"{name}-{number}.png")
        print("wrote", path)


if __name__ == "__main__":
    main(*sys.argv[1:])
