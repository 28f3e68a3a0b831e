"""The map that is a stage of its own, for executors that hold GPUs."""

import os
from dataclasses import dataclass
from typing import Any

from dataservice import nest, tensors
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition

MAX_GPUS = 64


@dataclass(eq=False, kw_only=True, repr=False)
class GpuMap(Map):
    gpus: int

    @property
    def label(self) -> str:
        return f"{super().label[:-1]}, gpus={self.gpus})"

    def prepare(self) -> None:
        if executor_hook.installed().is_executor and not os.environ.get("CUDA_VISIBLE_DEVICES"):
            raise FailedPrecondition("a dataset that runs within another's step gets no GPU. Put the step after that")
        super().prepare()

    def _transform(self, items: Items, scope: Scope) -> Items:
        for position, element in super()._transform(items, scope):
            try:
                element = element if type(element) is Failure else nest.map_leaves(_off_device, element)
            except USER_ERRORS as error:  # a kernel's fault shows only when its result is awaited
                element = self.fail(error, [position], scope)
            yield position, element


def _off_device(leaf: Any) -> Any:
    """The next process sees other GPUs, or none."""
    return leaf.detach().cpu() if tensors.is_tensor(leaf) else leaf


def gpu_stage(source: Step, gpus: int, **fields: Any) -> Step:
    before = source if type(source) is Boundary else Boundary(inputs=(source,))
    return Boundary(inputs=(GpuMap(inputs=(before,), gpus=gpus, **fields),))
