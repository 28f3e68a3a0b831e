"""Small sample files for the examples in docstrings."""

from support import example_data_files, example_media_files

WRITERS = example_data_files.WRITERS | example_media_files.WRITERS


def write_those_named(text, folder):
    """Writes each file or folder whose name begins a string in the text."""
    for name, write in WRITERS.items():
        if f'"{name}' in text:
            write(folder / name)
