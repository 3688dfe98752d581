"""Settles the size on which an image's boxes lie, where its labels state another than it has."""

from msgspec.structs import replace

from .records import LabelledImage, Problem
from .scan import Facts

Size = tuple[int, int]  # width, height
SLACK = 1  # pixels by which a size or a box may be off


def settle_sizes(
    images: list[LabelledImage], facts: dict[str, Facts], problems: list[Problem]
) -> list[LabelledImage]:
    """Give each image its size and its boxes in pixels. Returns those that have no error."""
    settled, doubtful = [], []
    for image in images:
        found = facts[image.file]
        # A stated size that fits also tells whether the boxes lie on the upright image.
        if not found.has_size(image.width, image.height):
            stated, own = (image.width, image.height), (found.width, found.height)
            image.width, image.height = own[::-1] if found.turned else own
            off = max(abs(stated[0] - image.width), abs(stated[1] - image.height))
            if min(stated) > 0 and off > SLACK and image.annotations and not image.fractional:
                doubtful.append((image, stated))
                continue
        if image.fractional:
            _scale(image, image.width, image.height)
        settled.append(image)

    # One image may show what happened to all that are like it.
    wrong = {_kind(x, stated) for x, stated in doubtful if _fit(x) and not _fit(x, stated)}
    shrunk = any(_fit(image, stated) and not _fit(image) for image, stated in doubtful)
    for image, stated in doubtful:
        across, down = image.width / stated[0], image.height / stated[1]
        alike = abs(stated[1] * across - image.height) <= SLACK * max(1, across)
        if _kind(image, stated) in wrong:
            problem = Problem(
                "repaired", "took the image's own size in place of the stated one", ""
            )
        elif alike and (across > 1 or shrunk) and _fit(image, stated):
            problem = Problem(
                "repaired", "scaled its boxes from the stated size to the image's", ""
            )
            _scale(image, across, down)
        else:
            kind = (
                "its boxes may have been drawn on an image of another size. Use that image, or "
                "state this one's size and scale the boxes to it"
            )
            problem = Problem("error", kind, "")
        sizes = f"{image.file} is {image.width}×{image.height}, not {stated[0]}×{stated[1]}"
        problems.append(problem._replace(file=image.labels_file, detail=sizes))
        if problem.severity != "error":
            settled.append(image)
    return settled


def _kind(image: LabelledImage, stated: Size) -> Size | None:
    """A converter may state one size for all images, or swap width and height in each."""
    return None if stated == (image.height, image.width) else stated


def _fit(image: LabelledImage, size: Size | None = None) -> bool:
    width, height = size or (image.width, image.height)
    boxes = (annotation.box for annotation in image.annotations)
    # People let a box run a little over the edge.
    return not any(
        x1 > 1.05 * width + SLACK or y1 > 1.05 * height + SLACK for _, _, x1, y1 in boxes
    )


def _scale(image: LabelledImage, across: float, down: float) -> None:
    image.annotations = [
        replace(a, box=(x0 * across, y0 * down, x1 * across, y1 * down), area=area)
        for a in image.annotations
        for (x0, y0, x1, y1), area in [(a.box, a.area and a.area * across * down)]
    ]
    image.fractional = False
