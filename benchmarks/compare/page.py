"""Fills the marked places of a page of the manual."""

import re
from pathlib import Path


def _place(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end of {name} -->)", re.DOTALL)


def check(page: Path, names: list[str]) -> None:
    text = page.read_text("utf-8")
    for name in names:
        if not _place(name).search(text):
            raise ValueError(f"{page} has no place for the {name}: add <!-- {name} --> and <!-- end of {name} -->")


def fill(page: Path, parts: dict[str, str]) -> None:
    text = page.read_text("utf-8")
    for name, part in parts.items():
        text = f"\n{part}\n\n".join(_place(name).split(text))
    page.write_text(text, "utf-8")
