"""YOLO's rows and names leave much unsaid, and none of it is guessed."""

import pytest

from exports import boxes_in, save
from fsaf import UserError

BOX, CORNERS = "0.6 0.7 0.2 0.4", (50, 50, 70, 90)


def read(root, rows, **files):
    files = {name.replace("_", "."): text for name, text in files.items()}
    save(root, {"images/a.jpg": None, "labels/a.txt": "\n".join(rows)} | files)
    return boxes_in(root)["train"]["images/a.jpg"]


@pytest.mark.parametrize(
    "ends",
    [
        ["0.9"],
        ["0.9 1", "0.8 1"],
        ["1 0.9", "0 0.8"],
        ["0.9 31"],
        ["0.55 0.6 0.65 0.8"],
        ["0.55 0.6 1 0 0 0"],
    ],
    ids=["confidence", "and id", "id first", "a high id", "key points", "with 0 or 1"],
)
def test_more_columns_are_not_taken_for_a_polygon(tmp_path, ends):
    with pytest.raises(UserError, match="columns"):
        read(tmp_path, [f"0 {BOX} {end}" for end in ends])


@pytest.mark.parametrize(
    ("row", "says"),
    [
        (f"{BOX} 0.55 0.6 2 0 0 0", ""),
        (f"{BOX} 0.55 0.6 0.65 0.8", "kpt_shape: [2, 2]"),
        ("0.5 0.5 0.7 0.5 0.7 0.9 0.5 0.9", ""),
        ("0.5 0.5 0.7 0.5 0.6 0.6 0.7 0.9 0.5 0.9", ""),
        ("0.5 0.5 0.7 0.9 0.7 0.5 0.5 0.9", "task: segment"),
    ],
    ids=["visibility", "kpt_shape", "four corners", "concave", "stated"],
)
def test_key_points_and_polygons_give_the_box(tmp_path, row, says):
    assert read(tmp_path, [f"0 {row}"], data_yaml=f"names: [cat]\n{says}") == [("cat", CORNERS)]


@pytest.mark.parametrize(
    ("text", "used", "expected"),
    [
        ("ant\n\nbee\ncat\n\n", [0, 3], "ant cat"),
        ("ant\n\nbee\ncat", [0, 1, 2], "ant bee cat"),
        ("ant\r\r\nbee\r\r\ncat\r\r\n", [2], "cat"),
        ("0: ant\n1: bee", [1], "bee"),
        ("0 euro\n5 euro", [1], "5 euro"),
    ],
)
def test_blank_lines_and_numbers_among_the_names(tmp_path, text, used, expected):
    found = read(tmp_path, [f"{n} {BOX}" for n in used], classes_txt=text)
    assert " ".join(label for label, _ in found) == expected


@pytest.mark.parametrize("used", [1, 2])
def test_a_blank_line_with_two_readings_is_refused(tmp_path, used):
    with pytest.raises(UserError, match=r"Line 2 of .*classes\.txt is blank"):
        read(tmp_path, [f"{used} {BOX}"], classes_txt="ant\n\nbee\ncat")


@pytest.mark.parametrize(
    "name", ["labels/labels.txt", "images/classes.txt", "cfg/x.names", "_darknet.labels", None]
)
def test_names_are_found_anywhere_or_else_are_numbers(tmp_path, name):
    save(tmp_path, {name: "ant\nbee"} if name else {})
    assert read(tmp_path, [f"1 {BOX}"]) == [("bee" if name else "1", CORNERS)]


def test_each_batch_may_number_the_classes_in_its_own_way(tmp_path):
    for folder, names in {"may": "ant\nbee", "june": "bee\nant"}.items():
        save(tmp_path / folder, {"a.jpg": None, "a.txt": f"0 {BOX}", "classes.txt": names})
    expected = {"june/a.jpg": [("bee", CORNERS)], "may/a.jpg": [("ant", CORNERS)]}
    assert boxes_in(tmp_path) == {"train": expected}
