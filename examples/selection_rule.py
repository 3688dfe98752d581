"""A selection rule of one's own. This script takes the arguments of the `fsaf` command:

python examples/selection_rule.py train DATA MODEL.FSAF.SELECTION best_box
"""

import fsaf
from fsaf.cli import main


@fsaf.SELECTION_REGISTRY.register()
def best_box(choice):
    """The level whose boxes fit best, whatever it makes of the class."""
    return choice.mean_per_level(choice.box_costs())


if __name__ == "__main__":
    main()
