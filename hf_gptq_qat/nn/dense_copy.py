"""The tensor that a packed layer shows as its `weight`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")


class DenseCopy(Tensor):
    """Tells its layer when it is written to. PEFT merges adapters that way, and a plain copy would lose them."""

    _is_hf_initialized = True  # or transformers would fill it with random numbers
    on_write: Callable[[Tensor], None]

    @classmethod
    def of(cls, dense: Tensor, on_write: Callable[[Tensor], None]) -> Self:
        copy = dense.as_subclass(cls)
        copy.on_write = on_write
        return copy

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        self.on_write(value.as_subclass(Tensor))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if in_place and args and isinstance(args[0], cls):
            args[0].data = args[0]
        return result
