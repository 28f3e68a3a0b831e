from xml.etree import ElementTree

import numpy as np
import pytest

from dataservice import Dataset, errors

TABLE = Dataset.from_arrays({"image": np.zeros((100, 4, 3), np.uint8), "name": ["a"] * 100})


def test_a_dataset_prints_its_length_steps_and_fields():
    assert repr(TABLE.shuffle(42).batch(8).with_options(seed=3)).splitlines() == [
        "Dataset: 13 elements, seed=3",
        "  steps:",
        "    from_arrays(100 rows)",
        "    shuffle(buffer_size=42)",
        "    batch(8)",
        "  fields:",
        "    image: uint8[None, 4, 3]",
        "    name: list[None]",
    ]


def test_the_labels_that_are_stored_stay():
    assert "range(99) -> shuffle(42)" in Dataset.range(99).shuffle(42).explain()


def test_printing_runs_no_user_code():
    calls = []
    stream = Dataset.from_generator(lambda: calls.append(1)).map(calls.append).cache().filter(bool)
    text = repr(stream.concatenate(TABLE.batch(2, collate=calls.append)).repeat())
    assert text.splitlines()[:4] == [
        "Dataset: endless",
        "  steps:",
        "      from_generator(<lambda>)",
        "      map(list.append) [cached]",
    ]
    assert "fields: not known" in text
    assert "fields: not known" in repr(TABLE.map(calls.append))
    assert not calls


def test_printing_reads_no_large_batch_and_stays_short():
    assert "fields: not known" in repr(Dataset.from_arrays(np.broadcast_to(0.0, (1000, 100_000))).batch(500))
    assert "and 492 more datasets" in repr(Dataset.concatenate(*[Dataset.range(2)] * 500))


def test_local_files_print_their_fields_and_a_snapshot_the_steps_before_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "meta": {"id": 1}}\n')
    rows = Dataset.from_jsonl(tmp_path / "a.jsonl")
    assert repr(rows).endswith("text: str\n    meta.id: int")
    for stored in (rows.map(len), rows.filter(len)):
        assert "(len)\n    snapshot(" in repr(stored.snapshot(tmp_path / "stored"))


def test_element_spec_has_the_nest_and_is_then_printed():
    dataset = Dataset.range(9).filter(bool).map(lambda n: ({"tokens": np.ones((n, 2), np.int32)}, "label"))
    fields, label = dataset.element_spec
    assert (fields["tokens"].shape, fields["tokens"].dtype, label.type) == ((None, 2), np.int32, str)
    assert repr(dataset).endswith("[0].tokens: int32[None, 2]\n    [1]: str")
    with pytest.raises(errors.FailedPrecondition, match="empty"):
        _ = Dataset.range(0).element_spec


def test_a_loader_prints_the_fields_of_its_first_batch(cluster):
    with TABLE.map(lambda row: row["image"]).batch(8).distribute(cluster, timeout=60) as loader:
        assert repr(loader).startswith("Loader: 13 elements\n")
        assert "fields: not known" in repr(loader)
        next(iter(loader))
        assert repr(loader).endswith("(element): uint8[8, 4, 3]")
        assert "uint8[8, 4, 3]" in loader._repr_html_()


def test_a_notebook_gets_a_table_with_names_escaped():
    table = ElementTree.fromstring(Dataset.from_arrays({"<b>": [1, 2, 3]}).shuffle(42)._repr_html_())
    assert [[cell.text for cell in row] for row in table.iter("tr")] == [
        ["Step", "Elements"],
        ["from_arrays(3 rows)", "3"],
        ["shuffle(buffer_size=42)", "3"],
        ["Field", "Type and shape"],
        ["<b>", "int"],
    ]
