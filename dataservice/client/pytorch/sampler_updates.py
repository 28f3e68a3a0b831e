"""Recognises a sampler that the program may update during an epoch, as in importance sampling."""

import inspect
import types

from dataservice.dataset.plan.code_walk import facts_of
from dataservice.dataset.plan.fingerprint import is_library

_BETWEEN_EPOCHS = ("__", "set_epoch", "set_start", "state_dict", "load_state_dict")


def is_updated_by_program(kind: type) -> bool:
    """Whether `__iter__` is a generator, and another of the user's methods changes an attribute that it reads."""
    methods = {
        name: member
        for base in reversed(kind.__mro__)
        if not is_library(base.__module__)
        for name, member in vars(base).items()
        if type(member) is types.FunctionType
    }
    if not inspect.isgeneratorfunction(methods.get("__iter__")):
        return False
    read = {"__iter__"}
    while called := read.intersection(methods):
        for name in called:
            read |= facts_of(methods.pop(name).__code__).names
    others = (facts_of(method.__code__) for name, method in methods.items() if not name.startswith(_BETWEEN_EPOCHS))
    for facts in others:
        changed = facts.assigned | facts.assigned_on_self | (facts.read_on_self if facts.fills_containers else set())
        if not changed.isdisjoint(read):
            return True
    return False
