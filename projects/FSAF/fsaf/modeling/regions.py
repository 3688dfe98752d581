"""Which cells belong to an object. Each function returns an (N, M, R) mask."""

from torch import Tensor

from .structures import Cells, Objects


def cells_touching(objects: Objects, cells: Cells, scale: float) -> Tensor:
    """Cells whose square overlaps the object's box, shrunk about its centre by `scale`."""
    # Working in float64 and rounding once puts an edge exactly on a cell's border when it is there.
    low, high = objects.boxes.double().chunk(2, dim=-1)
    margin = (high - low) * (1 - scale) / 2
    x0, y0 = (low + margin).float().split(1, dim=-1)
    x1, y1 = (high - margin).float().split(1, dim=-1)
    half = cells.stride / 2
    columns = (cells.x + half > x0) & (cells.x - half < x1)
    rows = (cells.y + half > y0) & (cells.y - half < y1)
    return columns & rows & objects.is_real()[..., None]


def effective_cells(objects: Objects, cells: Cells, effective_scale: float) -> Tensor:
    """Cells that touch the effective box and have their centre inside the object's box."""
    touching = cells_touching(objects, cells, effective_scale)
    x0, y0, x1, y1 = objects.boxes.split(1, dim=-1)
    effective = touching & (cells.x > x0) & (cells.x < x1) & (cells.y > y0) & (cells.y < y1)
    # An object that slips between all the centres still trains, on the finest level.
    slips_through = ~effective.any(-1, keepdim=True)
    return effective | (slips_through & (cells.level == 0) & touching)
