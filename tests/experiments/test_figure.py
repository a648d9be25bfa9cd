import io
import json

from PIL import Image

from experiments import figure


def description(png):
    return Image.open(io.BytesIO(png)).info["Description"]


def test_the_readme_s_figure_has_the_stored_results():
    assert description(figure.PICTURE.read_bytes()) == json.dumps(figure.points()), "run python -m experiments.figure"


def test_a_figure_says_what_it_was_drawn_from():
    series = {"one": [figure.Point("typical", 160.5, 0.99)], "two": [figure.Point("memory", 900.0, 0.5)]}
    assert json.loads(description(figure.draw(series))) == {
        "one": [["typical", 160.5, 0.99]],
        "two": [["memory", 900.0, 0.5]],
    }
