"""Every target, by name."""

from fuzz.targets import files, frames, records, stored, text

TARGETS = {name: target for module in (frames, records, files, stored, text) for name, target in module.TARGETS.items()}
