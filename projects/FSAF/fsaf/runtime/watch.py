"""Notices what a recorded graph would miss: new tensors or modules, other modes, and hooks."""

from typing import Any

from torch import nn

from . import private


class ModelWatch:
    """It keeps the model's tables at hand: walking it would cost as much as a small prediction."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._walk()
        self._state: list[Any] = []

    def has_changed(self) -> bool:
        """Since the last call."""
        self._follow_modules()
        tensors = [x for table in self._tensors for x in table.values() if x is not None]
        state: list[Any] = [(x.data_ptr(), x.requires_grad) for x in tensors]
        state += [(id(module), module.training) for module in self._modules]
        changed, self._state = state != self._state, state
        return changed

    def has_hooks(self, on_gradients: bool = False) -> bool:
        """Whether the user has a hook on the model, which a replay would not run."""
        self._follow_modules()
        hooks = (hook for table in self._hooks if table for hook in table.values())
        # Our own hooks belong to the network: they depend on nothing but their inputs.
        if any(not str(getattr(x, "__module__", "")).startswith("fsaf.") for x in hooks):
            return True
        tensors = (x for table in self._tensors for x in table.values() if x is not None)
        return on_gradients and any(map(private.has_gradient_hooks, tensors))

    def _follow_modules(self) -> None:
        if self._children != [x for table in self._child_tables for x in table.values()]:
            self._walk()

    def _walk(self) -> None:
        self._modules = modules = list(self._model.modules())
        self._child_tables = [private.child_table(module) for module in modules]
        self._children = [x for table in self._child_tables for x in table.values()]
        self._tensors = [x for module in modules for x in private.tensor_tables(module) if x]
        self._hooks = [x for module in modules for x in private.hook_tables(module)]
        self._hooks += private.global_hook_tables()
