"""Makes Accelerate's `prepare` keep our executors.

`prepare` divides a loader's sampler or dataset among the ranks, and returns a wrapper around a new loader of PyTorch's.
The hook changes only which loader that wrapper builds, and only where the prepared loader was ours. So the division,
the schedule and `gather_for_metrics` are Accelerate's own.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from dataservice.client.loader import Loader
from dataservice.errors import InvalidArgument
from dataservice.integrations import versions
from dataservice.integrations.method_hooks import replace_method


def install() -> None:
    if "accelerate.accelerator" in sys.modules:
        _install()


@functools.cache
def _install() -> None:
    versions.check_imported("accelerate")
    adapter = sys.modules["accelerate.data_loader"].DataLoaderAdapter
    replace_method(adapter, "__init__", _build)
    replace_method(adapter, "_update_state_dict", _for_our_loaders(lambda wrapper: None))
    replace_method(adapter, "state_dict", _for_our_loaders(_state_dict))
    replace_method(adapter, "load_state_dict", _for_our_loaders(_load_state_dict))
    accelerator = sys.modules["accelerate.accelerator"].Accelerator
    replace_method(accelerator, "prepare_data_loader", _with_schedule_check)
    replace_method(accelerator, "prepare_scheduler", _with_schedule_check)


def _build(
    original: Callable[..., None],
    wrapper: Any,
    dataset: Any,
    use_stateful_dataloader: bool = False,
    batch_sampler: Any = None,
    **arguments: Any,
) -> None:
    count = arguments.get("num_workers")
    if not hasattr(count, "own_arguments"):
        original(wrapper, dataset, use_stateful_dataloader, batch_sampler, **arguments)
        return
    wrapper.use_stateful_dataloader = use_stateful_dataloader
    wrapper.base_dataloader = count.build_prepared(wrapper, dataset, batch_sampler, arguments)  # type: ignore[union-attr]


def _for_our_loaders(method: Callable[..., Any]) -> Callable[..., Any]:
    def choose(original: Callable[..., Any], wrapper: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = method if isinstance(wrapper.base_dataloader, Loader) else original
        return chosen(wrapper, *arguments, **keywords)

    return choose


def _state_dict(wrapper: Any, unconsumed: int = 0) -> Any:
    """The wrapper reads one step ahead of its loop. If it dispatches, a step is one batch for each rank."""
    loader = wrapper.base_dataloader
    run = loader._run
    if run is None or not run.rounds or getattr(wrapper, "end_of_dataloader", True):
        return loader.state_dict(unconsumed)
    dispatches = hasattr(wrapper, "slice_fn") and not wrapper.split_batches
    step = wrapper.state.num_processes if dispatches else 1
    return loader.state_dict(unconsumed * step + (run.rounds - 1) % step + 1)


def _load_state_dict(wrapper: Any, state: Mapping[str, Any]) -> None:
    wrapper.base_dataloader = wrapper.base_dataloader._loader_for(state)
    wrapper.base_dataloader.load_state_dict(state)
    wrapper.iteration = int(state["epoch"])  # which the wrapper gives to the sampler and the dataset


def _with_schedule_check(
    original: Callable[..., Any], accelerator: Any, given: Any, *arguments: Any, **keywords: Any
) -> Any:
    """A prepared scheduler takes one step for each rank. It expects a length that was asked before any division."""
    prepared = original(accelerator, given, *arguments, **keywords)
    if accelerator.num_processes == 1:
        return prepared
    if prepared is given and type(given) is given.__class__ and isinstance(given, Loader):
        if not getattr(given, "_chose_share", True):
            raise InvalidArgument(
                'Accelerate cannot divide this dataset, which has no indices. Pass num_consumers="auto"'
            )
        if getattr(given, "_has_told_length", False) and given._options.share.consumers > 1:
            _with_divided_length.add(accelerator)
    steps_for_each_rank = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
    if accelerator in _with_divided_length and accelerator._schedulers and steps_for_each_rank:
        _with_divided_length.discard(accelerator)
        raise InvalidArgument(
            "a DataLoader with num_consumers has given its length for one rank, and a prepared scheduler takes a step "
            "for every rank, so the schedule would end early. Leave num_consumers out: prepare() divides the loader"
        )
    return prepared


_with_divided_length: "weakref.WeakSet[Any]" = weakref.WeakSet()
