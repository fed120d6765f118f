"""The figures of the README and the manual are all drawn by tools/figures.py."""

from tools import figures


def test_every_figure_is_drawn_readably_and_the_same_each_time():
    first, second = figures.figures(), figures.figures()
    assert set(first) == {file.stem for file in figures.FOLDER.iterdir()}
    for name, picture in first.items():
        assert picture.faults() == []
        assert picture.png() == second[name].png()
