"""Checks that an installed dataservice is complete: its native modules, its data files and its workers."""

import importlib
import io
from pathlib import Path

import numpy as np
from PIL import Image

import dataservice as ds
from dataservice.sources import jpeg_file

package = Path(ds.__file__).parent
assert package.parent.name == "site-packages"
assert (package / "py.typed").exists()
assert any((package / "dispatcher" / "page").iterdir())

stubs = list((package / "_native").glob("*.pyi"))
assert stubs
for stub in stubs:
    importlib.import_module(f"dataservice._native.{stub.stem}")

data = ds.Dataset.range(99).shuffle().filter(lambda x: x % 2).batch(8).map(lambda batch: int(batch.sum()))
with data.distribute(timeout=60) as loader:
    assert list(loader) == list(data)
assert sum(data) == 49**2

photo = io.BytesIO()
Image.effect_noise((64, 48), 50).convert("RGB").save(photo, "JPEG")
expected = Image.open(photo).resize((16, 16), Image.Resampling.BILINEAR)
assert jpeg_file.decodes_regions()
assert np.array_equal(ds.image.Resize((16, 16))(photo.getvalue()), expected)
