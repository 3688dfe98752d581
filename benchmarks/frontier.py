"""Plots AP against latency, from the tables in docs/accuracy.md and docs/speed.md.

./run python benchmarks/frontier.py
"""

from matplotlib.figure import Figure
from pages import DOCS

# Each model's row in the table of accuracy, and its name in the table of speed.
OURS = {"`--size fast`": "FSAF, fast", "`--size accurate`, without mixing": "FSAF, accurate"}
PEERS = {"YOLO11l": "YOLO11l", "RT-DETR-L": "RT-DETR-L"}


def number_beside(name: str, text: str, columns_on: int) -> float:
    """In the first row of a table that has a cell with this name."""
    rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    row = next(row for row in rows if name in row)
    return float(row[row.index(name) + columns_on].split()[0].replace(",", ""))


def main() -> None:
    accuracy = (DOCS / "accuracy.md").read_text()
    speed = (DOCS / "speed.md").read_text().split("<!-- bfloat16 -->")[1]
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for models, marker, label in (
        (OURS, "o", "FSAF: AP as measured, from a pretrained backbone"),
        (PEERS, "s", "Ultralytics: AP from others' logs, from COCO's weights"),
    ):
        times = [number_beside(name, speed, 1) for name in models.values()]
        aps = [number_beside(row, accuracy, 2) for row in models]
        axes.plot(times, aps, marker, label=label)
        for name, *point in zip(models.values(), times, aps, strict=True):
            axes.annotate(name, (point[0], point[1]), (6, 4), textcoords="offset points")
    nano = number_beside("YOLO26n", speed, 1)
    axes.axvline(nano, color="grey", ls=":", label="YOLO26n, whose AP here we do not know")
    axes.margins(0.2)
    axes.set(xlabel=f"Milliseconds per image; {speed.strip().split(';')[0]}", xlim=(0, None))
    axes.set_ylabel("AP on Aquarium")
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "images/ap_by_latency.png", dpi=100)


if __name__ == "__main__":
    main()
