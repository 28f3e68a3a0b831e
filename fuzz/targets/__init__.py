"""Every target, by name."""

from fuzz.targets import files, frames, images, records, stored, text

TARGETS = {
    name: target for module in (frames, records, files, stored, text, images) for name, target in module.TARGETS.items()
}
