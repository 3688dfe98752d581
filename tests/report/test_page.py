"""report.html as a browser shows it."""

import json
import shutil

import pytest

from fsaf.cli import main
from fsaf.report.mistakes import lay_out
from helpers import edit_json

NAMES = ["<script>document.title='run'</script>", "猫 & 犬", "$\\frac{x$ {{7*7}}", "سمكة"]
IMAGE = "<img src=x onerror=\"document.title='run'\">é.png"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


def opened(browser, file, width=1200):
    page, events = browser.new_page(viewport={"width": width, "height": 900}, offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.goto(file.as_uri())
    assert [event for event in events if not str(event).startswith("data:")] == [file.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [1200, 400])
def test_a_runs_page_is_whole_and_agrees_with_its_results(browser, run, scenes, tmp_path, width):
    page = opened(browser, tmp_path / shutil.copy(run / "report.html", tmp_path), width)
    scores = json.loads((run / "results.json").read_text())["bbox"]
    assert page.locator(".figures b").first.inner_text() == f"{scores['AP']:.1f}"
    assert page.locator("h2").all_inner_texts()[1:] == ["Training", "Level selection"]
    assert (page.locator(".pair img").count(), page.locator("svg").count()) == (6, 4)
    rows = [row.locator("td").all_inner_texts() for row in page.locator(".matrix tr").all()[1:-1]]
    objects = len(json.loads((scenes / "val.json").read_text())["annotations"])
    assert sum(int(cell or 0) for row in rows for cell in row) == objects
    assert f"of the {objects} objects" in page.locator("#findings").inner_text()
    table = [row.locator("td").all_inner_texts() for row in page.locator("#classes tr").all()[1:]]
    assert {row[0]: row[7] for row in table} == {
        key[3:]: f"{value:.1f}" for key, value in scores.items() if key.startswith("AP-")
    }
    assert sum(float(row[6]) for row in table) / 4 == pytest.approx(scores["AP50"], abs=0.06)
    missed = sum(int(row[-1] or 0) for row in rows)
    assert page.locator(".box.unseen, .box.low_score").count() == missed > 0


def test_names_stay_text_and_misses_are_drawn_on_their_objects(browser, own_scenes, tmp_path):
    def rename(content):
        for category, name in zip(content["categories"], NAMES, strict=True):
            category["name"] = name

    def one_object(content):
        (own_scenes / "val/0001.png").rename(own_scenes / "val" / IMAGE)
        content["images"] = [content["images"][0] | {"file_name": f"val/{IMAGE}"}]
        content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": [32, 64, 16, 8]}]

    for split in ("train", "val"):
        edit_json(own_scenes / f"{split}.json", own_scenes / f"{split}.json", rename)
    edit_json(own_scenes / "val.json", own_scenes / "val.json", one_object)
    run, scored = tmp_path / "<b>run", tmp_path / "scored"
    main(
        [
            "train",
            str(own_scenes),
            "--config",
            "fsaf_demo",
            "--output",
            str(run),
            "SOLVER.MAX_ITER",
            "1",
        ]
    )
    main(["eval", str(run), str(own_scenes), "--output", str(scored)])
    for folder in (run, scored):
        page = opened(browser, folder / "report.html")
        assert (page.title(), page.locator("script").count()) == (f"{folder.name}: report", 0)
        assert page.locator(".matrix thead bdi").all_inner_texts() == NAMES
        assert page.locator(".samples figcaption bdi").all_inner_texts() == [IMAGE]
        image, box = (page.locator(x).bounding_box() for x in (".image img", ".box.unseen"))
        place = [box["x"] - image["x"], box["y"] - image["y"], box["width"], box["height"]]
        assert [128 * x / image["width"] for x in place] == pytest.approx([32, 64, 16, 8], abs=0.2)


def test_the_matrix_of_many_classes_keeps_those_with_the_most_mistakes(run):
    names = [f"c{k}" for k in range(1200)]
    analysis = json.loads((run / "inference/analysis.json").read_text()) | {
        "class_names": names,
        "scores": {f"AP-{name}": 1 for name in names},
        "precision_by_recall": [[1]] * 1200,
        "confusion": [[k, k, 2] for k in range(1200)] + [[900, 1100, 5], [-1, 700, 3]],
    }
    matrix = lay_out(analysis)["matrix"]
    assert matrix["names"][-4:] == ["c700", "c900", "c1100", "(other classes)"]
    assert (len(matrix["rows"]), sum(map(sum, matrix["rows"]))) == (22, 2408)
