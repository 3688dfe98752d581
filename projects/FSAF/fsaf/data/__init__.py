"""From annotation files to checked records, and from records to batches."""

from .catalog import register_dataset
from .dataset import Dataset, load_dataset
from .images import IMAGE_SUFFIXES, from_pillow, read_image
from .loader import build_test_loader, build_train_loader, test_records, training_records
from .sources import source_of

__all__ = [
    "IMAGE_SUFFIXES",
    "Dataset",
    "build_test_loader",
    "build_train_loader",
    "from_pillow",
    "load_dataset",
    "read_image",
    "register_dataset",
    "source_of",
    "test_records",
    "training_records",
]
