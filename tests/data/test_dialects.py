"""What particular tools write, beyond the plain form of their format."""

import pytest

from exports import boxes_in, said_of, save
from fsaf import UserError
from fsaf.data import load_dataset

ROW = "0 .5 .5 .2 .2\n"
TURNED = {0: (10, 45, 90, 55), 90: (45, 10, 55, 90), 330: (12.86, 25.67, 87.14, 74.33)}


@pytest.fixture
def saved(tmp_path):
    """Writes the files, an image for each None, and returns each split's images by name."""

    def save_and_load(files):
        save(tmp_path, files)
        dataset = load_dataset(tmp_path)
        return {
            name: {x.file[len(f"{tmp_path}/") :]: x for x in dataset.usable(name).images}
            for name in dataset.splits
        }

    return save_and_load


def coco(**annotation):
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 45, 80, 10]} | annotation
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [annotation],
    }
    return {"a.jpg": None, "instances_default.json": content}


def voc(more=""):
    box = "<xmin>10</xmin><ymin>45</ymin><xmax>90</xmax><ymax>55</ymax>"
    return f"<annotation><object><name>cat</name><bndbox>{box}</bndbox>{more}</object></annotation>"


def names(splits):
    return {split: list(images) for split, images in splits.items()}


@pytest.mark.parametrize("degrees", TURNED)
@pytest.mark.parametrize("kind", ["coco", "voc"])
def test_cvats_rotated_rectangle_gives_its_bounds(saved, kind, degrees):
    attribute = f"<attribute><name>rotation</name><value>{degrees}.0</value></attribute>"
    files = {
        "coco": coco(attributes={"occluded": False, "rotation": degrees}),
        "voc": {"a.jpg": None, "a.xml": voc(f"<attributes>{attribute}</attributes>")},
    }
    (found,) = saved(files[kind])["train"]["a.jpg"].annotations
    assert found.box == pytest.approx(TURNED[degrees], abs=0.01)


@pytest.mark.parametrize(("attributes", "crowd"), [({"occluded": False}, False), (None, True)])
def test_cvats_masks_are_objects_and_cocos_crowds_are_not(saved, attributes, crowd):
    (found,) = saved(coco(iscrowd=1, attributes=attributes))["train"]["a.jpg"].annotations
    assert found.crowd == crowd


def test_labelmes_reserved_labels_are_no_classes(saved):
    shapes = [
        {"label": label, "points": [[1, 1], [9, 1], [9, 9]]}
        for label in ("__ignore__", "cat", "_background_")
    ]
    image = saved({"a.jpg": None, "a.json": {"shapes": shapes}})["train"]["a.jpg"]
    assert [a.label for a in image.annotations] == ["cat"]


TWO_CAMERAS = {
    "voc": {f"JPEGImages/{x}/1.jpg": None for x in "ab"}
    | {f"Annotations/{x}/1.xml": voc() for x in "ab"}
    | {"ImageSets/Main/train.txt": "a/1", "ImageSets/Main/val.txt": "b/1"},
    "darknet": {f"JPEGImages/{x}/1.jpg": None for x in "ab"}
    | {f"labels/{x}/1.txt": ROW for x in "ab"}
    | {"obj.names": "cat", "obj.data": "classes = 1\ntrain = data/x.txt\nvalid = data/val.txt"}
    | {"x.txt": "/gone/a/1.jpg", "val.txt": "/gone/b/1.jpg"},
}


@pytest.mark.parametrize("kind", TWO_CAMERAS)
def test_a_list_tells_namesakes_apart_by_their_folders(saved, kind):
    expected = {"train": ["JPEGImages/a/1.jpg"], "val": ["JPEGImages/b/1.jpg"]}
    assert names(saved(TWO_CAMERAS[kind])) == expected


@pytest.mark.parametrize(
    ("kind", "change"),
    [("voc", {"ImageSets/Main/val.txt": "1"}), ("darknet", {"val.txt": "1.jpg"})],
)
def test_a_name_that_fits_two_files_is_refused(saved, kind, change):
    with pytest.raises(UserError, match=r"val\.txt lists 1.* could be .*a/1.* or .*b/1"):
        saved(TWO_CAMERAS[kind] | change)


def boxes(root, files):
    return boxes_in(save(root, {"a.jpg": (200, 100)} | files))["train"]["a.jpg"]


def test_rolabelimgs_rotated_rectangle_gives_its_bounds(tmp_path):
    box = "<robndbox><cx>50</cx><cy>50</cy><w>80</w><h>10</h><angle>1.5708</angle></robndbox>"
    assert boxes(tmp_path, {"a.xml": voc(box)}) == [("cat", TURNED[90])]


def test_cvats_shapes(tmp_path):
    text = """<annotations><image name="a.jpg" width="200" height="100"><tag label="sunny"/>
      <box label="a" xtl="10" ytl="45" xbr="90" ybr="55" rotation="90"/>
      <polygon label="b" points="1,2;9,2;9,7" group_id="1"/>
      <mask label="b" left="20" top="30" width="5" height="6" rle="0, 30" group_id="1"/>
      <ellipse label="c" cx="100" cy="50" rx="30" ry="10" rotation="90"/>
      <points label="d" points="5,5"/></image></annotations>"""
    expected = [("a", TURNED[90]), ("b", (1, 2, 25, 36)), ("c", (90, 20, 110, 80))]
    assert boxes(tmp_path, {"all.xml": text}) == expected
    assert "has no area (shape 5 of a.jpg" in said_of(tmp_path)


def test_cvats_tracks_end_where_they_go_outside(tmp_path):
    box = '<box frame="{0}" outside="{1}" xtl="{0}" ytl="1" xbr="9" ybr="9"/>'.format
    text = f'<annotations><track label="a">{box(0, 0)}{box(1, 0)}{box(2, 1)}</track></annotations>'
    save(tmp_path, {f"frame_00000{n}.PNG": None for n in range(3)} | {"all.xml": text})
    expected = {f"frame_00000{n}.PNG": [("a", (n, 1, 9, 9))] for n in range(2)}
    assert boxes_in(tmp_path) == {"train": expected}


def region(id=None, **value):
    return {"id": id, "original_width": 200, "original_height": 100, "value": value}


AREA = {"x": 50, "y": 10, "width": 20, "height": 30}
DRAWN, OTHER = ({"result": [region(**AREA, rectanglelabels=[x])]} for x in ("cat", "dog"))


def task(**fields):
    return {"all.json": [{"data": {"photo": "/data/upload/7/0a1b2c3d-a.jpg"}} | fields]}


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([region(**AREA, rotation=90, rectanglelabels=["cat"])], (70, 10, 100, 50)),
        ([region(points=[[5, 5], [50, 9], [9, 40]], polygonlabels=["cat"])], (10, 5, 100, 40)),
        ([region(x=50, y=50, radiusX=10, radiusY=5, ellipselabels=["cat"])], (80, 45, 120, 55)),
        ([region("r", **AREA), region("r", **AREA, labels=["cat"])], (100, 10, 140, 40)),
        (
            [*DRAWN["result"], region(choices=["sunny"]), region(x=1, y=1, keypointlabels=["eye"])],
            (100, 10, 140, 40),
        ),
    ],
    ids=["about its corner", "polygon", "ellipse", "label apart", "others"],
)
def test_label_studios_shapes(tmp_path, results, expected):
    assert boxes(tmp_path, task(annotations=[{"result": results}])) == [("cat", expected)]


@pytest.mark.parametrize(
    "files",
    [
        task(annotations=[DRAWN], predictions=[OTHER]),
        task(annotations=[], predictions=[DRAWN]),
        task(annotations=[OTHER | {"was_cancelled": True}, DRAWN, DRAWN]),
        task(annotations=[OTHER, DRAWN | {"ground_truth": True}]),
        {"all.json": [{"image": "s3://x/a.jpg", "label": [AREA | {"rectanglelabels": ["cat"]}]}]},
    ],
    ids=["annotated", "predicted", "cancelled", "ground truth", "JSON-MIN"],
)
def test_which_of_label_studios_results_count(tmp_path, files):
    assert boxes(tmp_path, files) == [("cat", (100, 10, 140, 40))]


def test_label_studios_annotations_that_disagree_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.jpg: is labelled twice"):
        boxes(tmp_path, task(annotations=[DRAWN, OTHER]))


@pytest.mark.parametrize(
    "text",
    [
        "Export of May\n\nImage Path;X1;X2;Y1;Y2;Label;\n./a.jpg;10,500;90,5;20;60;'=cat;\n;;;;;;",
        "file\tclass\tleft\ttop\tright\tbottom\tscore\na.jpg\t'=cat\t10.5\t20\t90.5\t60\t0.9",
        "image,label,xmin,ymin,xmax,ymax,width,height\na.jpg,=cat,10.5,20,90.5,60,80,40",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,=cat,0.0525,0.4525,0.2,0.6",
        "a.jpg,10.5,20,90.5,60,=cat",
    ],
    ids=["from a spreadsheet", "tabs", "the box's size", "shares", "no header"],
)
def test_tables_as_people_keep_them(tmp_path, text):
    assert boxes(tmp_path, {"all.csv": text}) == [("=cat", (10.5, 20, 90.5, 60))]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,xmin,ymin,xmax,ymax\na.jpg,1,2,3,4", "it has no column class"),
        ("file,class,x1,y1,x2,y2\na.jpg,cat,1,,3,4", "row 2: its ymin is '', not a number"),
        ("file;class;x1;y1;x2;y2\na.jpg;cat;1;2;1,125;4", "1,125 could be a fraction or thousands"),
    ],
)
def test_a_bad_table_is_named_with_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=rf"all\.csv.*{cause}"):
        boxes(tmp_path, {"all.csv": text})


def test_a_table_that_was_made_from_other_labels_gives_way_to_them(tmp_path):
    files = {"a.xml": voc(), "all.csv": "a.jpg,1,2,3,4,dog"}
    assert boxes(tmp_path, files) == [("cat", TURNED[0])]
    assert "all.csv: is not read" in said_of(tmp_path)
