import numpy as np
import pytest
from PIL import Image

from qwen3vl_jax.cli.draw import draw_answer


def inked(answer):
    """The bounds of what was drawn on a white 400 x 200 picture, and the count."""
    blank = Image.new("RGB", (400, 200), "white")
    drawn, count = draw_answer(blank, answer)
    assert np.asarray(blank).min() == 255
    return drawn.point(lambda value: 255 - value).getbbox(), count


@pytest.mark.parametrize(
    "answer",
    [
        '{"bbox_2d": [250, 500, 750, 900]}',
        'Here:\n```json\n[\n\t{"bbox_2d": [250.0, 500, 750, 900]}\n]\n```',
        "[{'bbox_2d': [750, 900, 250, 500]}]",
        '{"objects": [{"bbox_2d": [[250, 500, 750, 900]]}]}',
        '[{"bbox_2d": [250, 500, 750, 900]}, {"bbox_2d": [1, 2, 3, 4',
        '[{"bbox_2d": [250, 500, 750, 900], "label": "cut o',
    ],
)
def test_a_box_is_scaled_from_thousandths(answer):
    assert inked(answer) == ((100, 100, 301, 181), 1)


@pytest.mark.parametrize("answer", ['[{"point_2d": [250, 500]}]', '<points x1="250" y1="500"></points>'])
def test_a_point_is_a_dot(answer):
    (left, top, right, bottom), count = inked(answer)
    assert ((left + right) // 2, (top + bottom) // 2, count) == (100, 100, 1)


def test_a_label_stands_above_its_box_whichever_comes_first():
    box, label = '"bbox_2d": [250, 500, 750, 900]', r'"label": "a \"{猫}\"\n"'
    assert inked(f"{{{box}, {label}}}") == inked(f"{{{label}, {box}}}")
    assert inked(f"{{{box}, {label}}}")[0][1] < 95


def test_boxes_and_points_are_all_counted():
    answer = (
        '[{"bbox_2d": [1, 2, 30, 40]}, {"point_2d": [5, 6]}] <points x1="1" y1="2" x2="3" y2="4" alt="a">a</points>'
    )
    assert inked(answer)[1] == 4


def test_a_box_beyond_the_picture_is_clipped():
    assert inked('{"bbox_2d": [-5, 0, 1000, 99999999999]}') == ((0, 0, 400, 200), 1)


@pytest.mark.parametrize("answer", ["", "A cat [1, 2, 3, 4].", '{"bbox_2d": [1, 2, 3]}', '{"point_2d": null}'])
def test_an_answer_without_shapes_draws_nothing(answer):
    assert inked(answer) == (None, 0)
