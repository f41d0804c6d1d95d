"""Insert mixnms below any predictor or validator class, and keep that class's overrides."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def build_subclass(user_class: type, merging_class: type) -> type:
    """Return a subclass of `user_class` whose `super().postprocess` reaches `merging_class`.

    `merging_class` derives from `DetectionPredictor` or `DetectionValidator`, where Ultralytics
    runs NMS. In the MRO it thus follows the user's class and the task's class.
    """
    is_stock = issubclass(merging_class, user_class)
    bases = (merging_class,) if is_stock else (user_class, merging_class)

    def postprocess(self: Any, *args: object, **kwargs: object) -> object:
        self.reached_mixnms = False
        outputs = inherited_postprocess(self, *args, **kwargs)
        if not self.reached_mixnms:
            raise TypeError(
                f"{user_class.__name__}.postprocess does not call super().postprocess, so mixnms "
                "cannot replace its NMS: call mixnms.merge_dense in it, or mixnms.detach(model)"
            )
        return outputs

    subclass: Any = type(user_class.__name__, bases, {})
    inherited_postprocess, subclass.postprocess = subclass.postprocess, postprocess
    return subclass
