"""The anchor-free branch against the plain-loop reference, and against figures worked by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fsaf
from fsaf.modeling import Objects, structures
from fsaf.modeling.decoding import merge, suppress
from fsaf.modeling.regions import cells_touching, effective_cells
from fsaf.modeling.selection import Choice, online
from reference import Reference, nms

STRIDES = [8, 16, 32, 64, 128]
PLUS = {
    "effective_scale": 0.4,
    "ignore_scale": 0.0,
    "loss_weight": 1.0,
    "cls_loss": "quality_focal",
    "box_loss": "giou",
    "box_loss_weight": 2.0,
}
BINNED = PLUS | {"box_bins": 5, "offset_normalizer": 1.5}
UNUSUAL = {"ignore_scale": 0.9, "offset_normalizer": 2.5, "focal_alpha": 0.6, "focal_gamma": 0.5}


class Case:
    """A head whose convolutions pass the given outputs through, and the reference beside it."""

    def __init__(self, images, size=(128, 128), classes=2, seed=None, strides=STRIDES, **options):
        self.images = images  # the [(box, label)] of each
        sizes = [(math.ceil(size[0] / s), math.ceil(size[1] / s)) for s in strides]
        self.reference = Reference(sizes, strides, **options)
        self.head = fsaf.FSAFHead(in_channels=1, num_classes=classes, strides=strides, **options)
        self.head.cls_logits = self.head.box_offsets = nn.Identity()
        if self.head.centerness is not None:  # the sum of the cell's four offsets
            self.head.centerness = nn.Conv2d(4, 1, 1, bias=False)
            nn.init.ones_(self.head.centerness.weight)
        generator = torch.Generator().manual_seed(seed or 0)

        def outputs(channels, mean, spread):
            shapes = [(len(images), channels, *size) for size in sizes]
            spread = 0 if seed is None else spread
            return [
                (mean + spread * torch.randn(s, generator=generator)).requires_grad_()
                for s in shapes
            ]

        self.logits, self.offsets = (
            outputs(classes, 0, 2),
            outputs(4 * options.get("box_bins", 1), 0.5, 0.4),
        )
        self.objects = Objects.pad(
            [torch.tensor([box for box, _ in image]).view(-1, 4) for image in images],
            [torch.tensor([label for _, label in image], dtype=torch.int64) for image in images],
        )
        self.cells = [
            (level, *cell) for level in range(len(strides)) for cell in self.reference.cells(level)
        ]

    def run(self):
        self.predictions = self.head(self.logits, self.offsets)
        self.levels = self.head.select_levels(self.predictions, self.objects).levels
        self.targets = self.head.build_targets(self.predictions.cells, self.objects, self.levels)
        self.losses = self.head.losses(self.predictions, self.targets)
        return self

    def plain(self, n):
        return [
            [x[n].permute(1, 2, 0).tolist() for x in maps] for maps in (self.logits, self.offsets)
        ]

    def named(self, mask):
        return {self.cells[index] for index in mask.nonzero()[:, 0].tolist()}

    def check_against_reference(self):
        self.run()
        for n, objects in enumerate(self.images):
            levels = [self.reference.level(box, label, *self.plain(n)) for box, label in objects]
            assert self.levels[n, : len(objects)].tolist() == levels
            positives, ignored = self.reference.targets(objects, levels)
            labelled = zip(
                self.cells,
                self.targets.boxes[n].tolist(),
                self.targets.classes[n].tolist(),
                strict=True,
            )
            assert {cell: (tuple(box), k) for cell, box, k in labelled if k >= 0} == positives
            pairs = (
                [] if self.targets.ignored is None else self.targets.ignored[n].nonzero().tolist()
            )
            assert {(*self.cells[index], k) for index, k in pairs} == ignored
        expected = self.reference.losses([(x, *self.plain(n)) for n, x in enumerate(self.images)])
        assert [loss.item() for loss in self.losses.values()] == pytest.approx(expected, rel=1e-4)


def block(level, rows, columns):
    return {(level, i, j) for i in rows for j in columns}


WORKED_EXAMPLE = [[((21, 30, 91, 70), 0)]]


def test_worked_example_regions():
    case = Case(WORKED_EXAMPLE).run()
    cells = case.predictions.cells
    assert case.named(effective_cells(case.objects, cells, 0.2)[0, 0]) == (
        block(0, [5, 6], [6, 7]) | {(1, 2, 3), (1, 3, 3), (2, 1, 1), (3, 0, 0), (4, 0, 0)}
    )
    assert case.named(cells_touching(case.objects, cells, 0.5)[0, 0]) == (
        block(0, range(5, 8), range(4, 10))
        | block(1, [2, 3], [2, 3, 4])
        | {(2, 1, 1), (2, 1, 2), (3, 0, 0), (3, 0, 1), (4, 0, 0)}
    )


def test_worked_example_costs():
    case = Case(WORKED_EXAMPLE).run()
    effective = effective_cells(case.objects, case.predictions.cells, 0.2)
    choice = Choice(
        case.objects, effective, case.predictions, case.head.focal_loss, case.head.box_loss
    )
    expected = pytest.approx([1.2228, 0.7002, 1.9400, 3.3263, 4.7126], abs=1e-4)
    assert online(choice)[0, 0].tolist() == expected
    assert case.reference.costs(*WORKED_EXAMPLE[0][0], *case.plain(0)) == expected


@pytest.mark.parametrize(
    ("selection", "level", "losses"),
    [("online", 1, [42.6719, 0.5269]), ("heuristic", 0, [21.4226, 1.0495])],
)
def test_worked_example_losses(selection, level, losses):
    case = Case(WORKED_EXAMPLE, selection=selection, loss_weight=1.0)
    case.check_against_reference()
    assert case.levels.item() == level
    assert [loss.item() for loss in case.losses.values()] == pytest.approx(losses, abs=1e-4)


@st.composite
def labelled_boxes(draw):
    """Whole and eighth pixels, so that edges often fall exactly on cells' borders and centres."""
    step = draw(st.sampled_from([0.125, 1, 4, 10]))
    (x0, x1), (y0, y1) = (
        sorted(
            draw(st.lists(st.integers(0, int(limit / step)), min_size=2, max_size=2, unique=True))
        )
        for limit in (160, 96)
    )
    return tuple(float(step * x) for x in (x0, y0, x1, y1)), draw(st.integers(0, 2))


@pytest.mark.parametrize(
    "options", [{}, {"selection": "heuristic"}, BINNED, UNUSUAL, {"centerness": True}], ids=str
)
@given(
    st.lists(st.lists(labelled_boxes(), max_size=5), min_size=1, max_size=2), st.integers(0, 999)
)
def test_levels_targets_and_losses_equal_the_reference(options, images, seed):
    Case(images, (96, 160), 3, seed, **options).check_against_reference()


@given(st.lists(labelled_boxes(), min_size=4, max_size=8), st.integers(0, 999))
def test_working_through_objects_in_groups_changes_nothing(objects, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structures, "PAIRS_PER_GROUP", 1000)  # three objects at a time
        Case([objects], (96, 160), 3, seed).check_against_reference()


@pytest.mark.parametrize(
    ("side", "level"),
    [(55, 0), (111, 0), (112, 1), (223, 1), (224, 2), (448, 3), (895, 3), (896, 4)],
)
def test_heuristic_steps_at_powers_of_two_from_224(side, level):
    case = Case([[((0, 0, side, side), 0)]], (896, 896), selection="heuristic")
    assert case.run().levels.item() == level


def test_the_finer_level_wins_a_tie():
    case = Case([[((0, 0, 128, 128), 0)]], strides=[64, 128])
    with torch.no_grad():  # Both levels predict the box exactly.
        case.offsets[1].fill_(0.125)
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            case.offsets[0][0, :, i, j] = (
                torch.tensor([1 + 2 * j, 1 + 2 * i, 3 - 2 * j, 3 - 2 * i]) / 8
            )
    assert len(set(case.reference.costs((0, 0, 128, 128), 0, *case.plain(0)))) == 1
    assert case.run().levels.item() == 0


@pytest.mark.parametrize("order", [1, -1])
def test_between_equal_areas_the_first_listed_owns_a_cell(order):
    objects = [((40, 30, 60, 70), 0), ((30, 40, 70, 60), 1)][::order]
    case = Case([objects], selection="heuristic").run()
    assert case.targets.classes[0, case.cells.index((0, 6, 6))] == objects[0][1]


def test_areas_that_float32_cannot_tell_apart_still_rank():
    objects = [((0, 0, 4097, 4097), 0), ((0, 0, 4096, 4098), 1)]  # the second is 1 pixel smaller
    case = Case([objects], (4608, 4608), strides=[512]).run()
    assert case.targets.classes[0, case.cells.index((0, 4, 4))] == 1


def test_gradients_reach_only_the_chosen_level():
    case = Case(WORKED_EXAMPLE).run()
    sum(case.losses.values()).backward()
    assert [bool(x.grad.any()) for x in case.offsets] == [False, True, False, False, False]
    assert [int((x.grad < 0).sum()) for x in case.logits] == [0, 2, 0, 0, 0]
    assert [int((x.grad == 0).sum()) for x in case.logits] == [18, 4, 2, 0, 0]  # the ignored


@pytest.mark.parametrize("output", [0, 1])
def test_gradients_equal_the_reference_by_finite_differences(output):
    case = Case([[((21.5, 30.25, 91, 70.5), 0)]], seed=3, selection="heuristic")
    case.offsets[0].data.abs_()  # Below zero, the way back adds a gradient of its own.
    case.run()
    sum(case.losses.values()).backward()
    for channel in range(2):
        totals = []
        for change in (1e-6, -1e-6):
            plain = case.plain(0)
            plain[output][0][5][6][channel] += change
            totals.append(sum(case.reference.losses([(case.images[0], *plain)])))
        ours = (case.logits, case.offsets)[output][0].grad[0, channel, 5, 6].item()
        assert ours == pytest.approx((totals[0] - totals[1]) / 2e-6, rel=1e-3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("label", [0, 1])
def test_an_ignore_box_over_another_centre_leaves_both_their_positives(order, label):
    large, small = (10, 10, 110, 110), (34, 34, 54, 54)
    case = Case([[(large, 0), (small, label)][::order]], selection="heuristic")
    case.check_against_reference()
    for cell, box, k in (((0, 5, 5), small, label), ((0, 7, 7), large, 0)):
        index = case.cells.index(cell)
        assert tuple(case.targets.boxes[0, index].tolist()) == box
        assert case.targets.classes[0, index] == k
        assert not case.targets.ignored[0, index, k]


@pytest.mark.parametrize("options", [{}, PLUS], ids=["paper", "plus"])
@pytest.mark.parametrize("start", [[0.0] * 4, [-1.0] * 4, [2e-4] * 4, [-1, 0.5, 0.5, 0.5]], ids=str)
def test_offsets_at_or_below_zero_learn_their_way_back(start, options):
    case = Case([[((4, 4, 124, 124), 0)]], strides=[8], **options)
    with torch.no_grad():
        case.offsets[0].copy_(torch.tensor(start).view(4, 1, 1))
    case.check_against_reference()
    optimizer = torch.optim.Adam(case.offsets, lr=0.05, betas=(0.8, 0.9))
    for _ in range(150):
        optimizer.zero_grad()
        case.run().losses["loss_af_box_reg"].backward()
        assert case.offsets[0].grad.isfinite().all()
        optimizer.step()
    boxes = case.predictions.boxes[case.targets.classes >= 0]
    assert (boxes - torch.tensor([4, 4, 124, 124])).abs().max() < 4


@pytest.mark.parametrize("selection", ["online", "heuristic"])
@pytest.mark.parametrize("box", [(9, 9, 11, 11), (9, 20, 11, 220), (20, 9, 220, 11)])
def test_boxes_between_cell_centres_train_on_the_finest_level(box, selection):
    case = Case([[(box, 1)]], (256, 256), seed=0, selection=selection)
    case.check_against_reference()
    assert case.levels.item() == 0
    assert (case.targets.classes == 1).any()


@given(
    st.booleans(), st.integers(0, 999), st.sampled_from([3, 20, 1000]), st.sampled_from([2, 100])
)
def test_detections_equal_the_reference(centerness, seed, per_level, limit):
    case = Case([[]], (64, 96), 3, seed, centerness=centerness).run()
    found = merge(case.head.candidates(case.predictions, per_level))
    boxes, scores, classes = (x[0] for x in found[:3])
    count = int((scores > 0.3).sum())
    kept = suppress(boxes[:count], scores[:count], classes[:count], 0.3, limit)
    expected = nms(case.reference.candidates(*case.plain(0), 0.3, per_level), 0.3, limit)
    assert classes[kept].tolist() == [label for _, label, _ in expected]
    torch.testing.assert_close(boxes[kept], torch.tensor([box for *_, box in expected]))


def test_nms_looks_further_when_the_best_boxes_suppress_each_other():
    boxes = torch.tensor([[0.0, 0, 10, 10]] * 500 + [[20, 20, 30, 30]])
    kept = suppress(boxes, torch.linspace(1, 0.5, 501), torch.zeros(501).long(), 0.5, 2)
    assert kept.tolist() == [0, 500]


def test_nms_keeps_classes_apart_at_negative_coordinates_and_high_class_numbers():
    boxes = torch.tensor([[-900.0, -900, 10, 10]] * 2)
    assert suppress(boxes, torch.tensor([0.9, 0.8]), torch.tensor([0, 1]), 0.5, 9).tolist() == [
        0,
        1,
    ]
    boxes = torch.tensor([[0, 0, 1, 1], [0.3, 0, 1.3, 1], [0, 0, 9000, 9000]])  # IoU 0.54
    assert suppress(boxes, torch.ones(3), torch.full((3,), 1200), 0.5, 9).tolist() == [0, 2]


def test_initial_weights():
    torch.manual_seed(0)
    head = fsaf.FSAFHead(in_channels=256, num_classes=80, strides=STRIDES)
    assert head.cls_logits.bias.tolist() == pytest.approx([-math.log(99)] * 80)
    assert head.box_offsets.bias.tolist() == pytest.approx([0.1] * 4)
    for conv in (head.cls_logits, head.box_offsets):
        assert conv.weight.std().item() == pytest.approx(0.01, rel=0.05)


def test_binned_offsets_start_at_the_bias():
    head = fsaf.FSAFHead(in_channels=1, num_classes=1, strides=[8], box_bins=32, box_bias=2.0)
    (box,) = head(*[[torch.zeros(1, 1, 1, 1)]] * 2).boxes[0]
    assert box.tolist() == pytest.approx([-60, -60, 68, 68], abs=0.01)


@given(st.lists(st.lists(labelled_boxes(), max_size=5), min_size=2, max_size=2), st.integers(0, 99))
def test_the_tally_counts_levels_and_agreement_with_the_heuristic(images, seed):
    case, by_size = (Case(images, (96, 160), 3, seed, selection=s) for s in ("online", "heuristic"))
    predictions = case.head(case.logits, case.offsets)
    for learning in (True, False, True):
        with torch.set_grad_enabled(learning):
            case.head.compute_losses(predictions, case.objects)
    pairs = [
        [c.reference.level(box, label, *case.plain(n)) for c in (case, by_size)]
        for n, objects in enumerate(images)
        for box, label in objects
    ]
    counts = [sum(a == level for a, _ in pairs) for level in range(5)]
    assert case.head.tally.tolist() == [2 * n for n in (*counts, sum(a == b for a, b in pairs))]


def test_a_rule_of_ones_own_still_gets_only_levels_with_cells():
    def coarsest(choice):
        return -torch.arange(5.0).expand(*choice.objects.classes.shape, 5)

    def never(choice):
        return coarsest(choice) * 0 + math.inf

    fsaf.SELECTION_REGISTRY.register(coarsest), fsaf.SELECTION_REGISTRY.register(never)
    # The second box holds a cell's centre on P4 only, the third on P3 and P5.
    objects = [[((21, 30, 91, 70), 0), ((22, 22, 26, 26), 0), ((43, 43, 53, 53), 0)]]
    assert Case(objects, selection="coarsest").run().levels.tolist() == [[4, 1, 2]]
    assert Case(objects, selection="never").run().levels[0, :2].tolist() == [0, 1]


def test_detect_names_each_detections_level_and_clips_its_box():
    case = Case([[]])
    with torch.no_grad():
        for logits in case.logits:
            logits.fill_(-9)
        case.logits[2][0, 1, 0, 3] = 0
    (found,) = case.head.detect(case.head(case.logits, case.offsets), [(100, 120)])
    assert found.pred_boxes.tensor.tolist() == [[48, 0, 120, 80]]
    assert (found.scores, found.pred_classes, found.pred_levels) == (0.5, 1, 5)
