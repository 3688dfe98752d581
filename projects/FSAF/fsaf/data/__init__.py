"""From annotation files to checked records, and from records to batches."""

from .catalog import class_names_of, register_dataset, registered_name
from .dataset import Dataset, load_dataset
from .images import IMAGE_SUFFIXES, from_pillow, read_image
from .loader import build_test_loader, build_train_loader, test_records, training_records

__all__ = [
    "IMAGE_SUFFIXES",
    "Dataset",
    "build_test_loader",
    "build_train_loader",
    "class_names_of",
    "from_pillow",
    "load_dataset",
    "read_image",
    "register_dataset",
    "registered_name",
    "test_records",
    "training_records",
]
