"""Prints the README's first example that needs no framework."""

import re
from pathlib import Path

readme = (Path(__file__).resolve().parent.parent / "README.md").read_text("utf-8")
blocks = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
print(next(block for block in blocks if not re.search(r"^(import|from) (torch|jax)", block, re.MULTILINE)))
