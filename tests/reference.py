"""The anchor-free branch in plain loops over Python numbers. It shares no code with the package.

Geometry is in exact fractions. An output is indexed [level][row][column][channel].
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import product


def shrink(box, scale):
    x0, y0, x1, y1 = map(Fraction, box)
    scale = Fraction(str(scale))
    cx, cy, w, h = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) * scale, (y1 - y0) * scale
    return cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def overlap(a, b):
    width = min(a[2], b[2]) - max(a[0], b[0])
    height = min(a[3], b[3]) - max(a[1], b[1])
    return width * height if width > 0 and height > 0 else 0


def iou(a, b):
    return overlap(a, b) / (area(a) + area(b) - overlap(a, b))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@dataclass
class Reference:
    sizes: list  # (rows, columns) of each level
    strides: list
    selection: str = "online"
    effective_scale: float = 0.2
    ignore_scale: float = 0.5
    offset_normalizer: float = 4.0
    loss_weight: float = 0.5
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    cls_loss: str = "focal"
    box_loss: str = "iou"
    box_loss_weight: float = 1.0
    box_bins: int = 0
    centerness: bool = False  # its logit is the sum of the cell's offsets

    def cells(self, level):
        return product(range(self.sizes[level][0]), range(self.sizes[level][1]))

    def touching(self, box, scale, level):
        s, inner = self.strides[level], shrink(box, scale)
        return [
            (i, j)
            for i, j in self.cells(level)
            if overlap((j * s, i * s, (j + 1) * s, (i + 1) * s), inner) > 0
        ]

    def effective(self, box):
        found = [
            [
                (i, j)
                for i, j in self.touching(box, self.effective_scale, level)
                if box[0] < (j + 0.5) * s < box[2] and box[1] < (i + 0.5) * s < box[3]
            ]
            for level, s in enumerate(self.strides)
        ]
        if not any(found):
            found[0] = self.touching(box, self.effective_scale, 0)
        return found

    def predicted_box(self, offsets, level, i, j):
        s = self.strides[level]
        sides = offsets[level][i][j]
        if self.box_bins:
            sides = [sum(n * p for n, p in enumerate(x)) for x in self.distributions(sides)]
        left, top, right, bottom = (max(o, 1e-4) * self.offset_normalizer * s for o in sides)
        cx, cy = (j + 0.5) * s, (i + 0.5) * s
        return cx - left, cy - top, cx + right, cy + bottom

    def distributions(self, outputs):
        weights = [math.exp(x) for x in outputs]
        sides = [weights[n : n + self.box_bins] for n in range(0, len(weights), self.box_bins)]
        return [[x / sum(side) for x in side] for side in sides]

    def distribution_loss(self, box, offsets, level, i, j):
        s, total = self.strides[level], 0
        x, y = (j + 0.5) * s, (i + 0.5) * s
        distances = x - box[0], y - box[1], box[2] - x, box[3] - y
        for distance, p in zip(distances, self.distributions(offsets[level][i][j]), strict=True):
            t = min(max(distance / s / self.offset_normalizer, 0), self.box_bins - 1)
            low = min(math.floor(t), self.box_bins - 2)
            total -= (low + 1 - t) * math.log(p[low]) + (t - low) * math.log(p[low + 1])
        return 0.25 * total / 4

    def focal(self, logit, positive):
        p = sigmoid(logit) if positive else sigmoid(-logit)
        alpha = self.focal_alpha if positive else 1 - self.focal_alpha
        return -alpha * (1 - p) ** self.focal_gamma * math.log(p)

    def quality_focal(self, logit, target):
        p = sigmoid(logit)
        cross_entropy = -target * math.log(p) - (1 - target) * math.log(sigmoid(-logit))
        return abs(target - p) ** self.focal_gamma * cross_entropy

    def regression(self, a, b):
        if self.box_loss == "iou":
            return self.box_loss_weight * -math.log(max(iou(a, b), 1e-6))
        hull = area((min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])))
        union = area(a) + area(b) - overlap(a, b)
        return self.box_loss_weight * (1 - (iou(a, b) - (hull - union) / hull))

    def centerness_loss(self, box, offsets, level, i, j):
        x, y = (j + 0.5) * self.strides[level], (i + 0.5) * self.strides[level]
        across, down = sorted([x - box[0], box[2] - x]), sorted([y - box[1], box[3] - y])
        inside = across[0] > 0 and down[0] > 0
        target = math.sqrt(across[0] / across[1] * down[0] / down[1]) if inside else 0
        p = sigmoid(sum(offsets[level][i][j]))
        return -target * math.log(p) - (1 - target) * math.log(1 - p)

    def score(self, logit, offsets):
        if self.centerness:
            return math.sqrt(sigmoid(logit) * sigmoid(sum(offsets)))
        return sigmoid(logit)

    def costs(self, box, label, logits, offsets):
        costs = []
        for level, cells in enumerate(self.effective(box)):
            total = 0
            for i, j in cells:
                total += sum(self.focal(x, k == label) for k, x in enumerate(logits[level][i][j]))
                total += self.regression(self.predicted_box(offsets, level, i, j), box)
            costs.append(total / len(cells) if cells else math.inf)
        return costs

    def level(self, box, label, logits, offsets):
        if self.selection == "online":
            costs = self.costs(box, label, logits, offsets)
            return costs.index(min(costs))
        wanted = math.floor(5 + math.log2(math.sqrt(area(box)) / 224))
        possible = [level for level, cells in enumerate(self.effective(box)) if cells]
        return min(possible, key=lambda level: abs(math.log2(self.strides[level]) - wanted))

    def targets(self, objects, levels):
        """{(level, i, j): (box, label)} of the positives, and the ignored (level, i, j, label)."""
        positives, ignored = {}, set()
        for (box, label), level in zip(objects, levels, strict=True):
            for i, j in self.effective(box)[level]:
                if (level, i, j) not in positives or area(box) < area(positives[level, i, j][0]):
                    positives[level, i, j] = (box, label)
            for near in (level - 1, level, level + 1):
                if 0 <= near < len(self.strides):
                    ignored |= {
                        (near, i, j, label) for i, j in self.touching(box, self.ignore_scale, near)
                    }
        return positives, ignored - {(*cell, label) for cell, (_, label) in positives.items()}

    def losses(self, batch):
        """The losses for [(objects, logits, offsets) of each image]."""
        cls_sum = box_sum = centerness_sum = count = 0
        for objects, logits, offsets in batch:
            levels = [self.level(box, label, logits, offsets) for box, label in objects]
            positives, ignored = self.targets(objects, levels)
            count += len(positives)
            for level in range(len(self.strides)):
                for i, j in self.cells(level):
                    box, label = positives.get((level, i, j), (None, None))
                    predicted = self.predicted_box(offsets, level, i, j)
                    if box:
                        box_sum += self.regression(predicted, box)
                        if self.box_bins:
                            box_sum += self.distribution_loss(box, offsets, level, i, j)
                        centerness_sum += self.centerness_loss(box, offsets, level, i, j)
                    for k, logit in enumerate(logits[level][i][j]):
                        if (level, i, j, k) in ignored:
                            continue
                        if self.cls_loss == "focal":
                            cls_sum += self.focal(logit, k == label)
                        else:
                            cls_sum += self.quality_focal(
                                logit, iou(predicted, box) if k == label else 0
                            )
        totals = [cls_sum, box_sum, *([centerness_sum] if self.centerness else [])]
        return [self.loss_weight * total / max(count, 1) for total in totals]

    def candidates(self, logits, offsets, threshold, per_level):
        found = []
        for level in range(len(self.strides)):
            pairs = [
                (
                    self.score(logit, offsets[level][i][j]),
                    k,
                    self.predicted_box(offsets, level, i, j),
                )
                for i, j in self.cells(level)
                for k, logit in enumerate(logits[level][i][j])
            ]
            found += sorted((pair for pair in pairs if pair[0] > threshold), reverse=True)[
                :per_level
            ]
        return found


def nms(candidates, threshold, limit):
    """The best `limit` of (score, label, box) after class-wise suppression."""
    kept = []
    for score, label, box in sorted(candidates, reverse=True):
        if all(label != other or iou(box, better) <= threshold for _, other, better in kept):
            kept.append((score, label, box))
    return kept[:limit]
