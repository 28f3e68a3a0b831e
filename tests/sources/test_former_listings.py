"""States and snapshots know a source by its listing. The digests here are those that the first release gave."""

import pytest

import dataservice as ds
from dataservice.dataset.dataset import plan_of


def source_step(dataset):
    return plan_of(dataset.filter(bool)).steps[0]


@pytest.mark.parametrize(
    ("source", "name", "data", "listing"),
    [
        (ds.Dataset.from_csv, "a.csv", "a,b\n,kg\nx,1\ny,2\n", "d5116f4c877ff218"),
        (ds.Dataset.from_csv, "a.tsv", 'a\tb\n"x ""y"""\t1\n', "dadc4083d0c0bac7"),
        (ds.Dataset.from_csv, "a.tsv", 'a\tb\n12" x\t1\n', "04102220c138baa0"),
        (ds.Dataset.from_jsonl, "a.json", "[1]\n[2]\n", "c601bdbd5bcc27a9"),
        (ds.Dataset.from_webdataset, "a.tar", bytes(1024), "289b17d3f8cb0671"),
        (ds.Dataset.from_image_folder, "a.png", "?", "211b5013aaaa372f"),
    ],
    ids=["units", "quoted", "quote within a field", "lines of arrays", "tar", "image"],
)
def test_a_file_that_is_read_as_before_keeps_its_listing(write, source, name, data, listing):
    assert source_step(source(write(data, name))).listing == listing


@pytest.mark.parametrize(
    ("source", "name", "data", "former"),
    [
        (ds.Dataset.from_csv, "a.tsv", 'a\tb\n"x" y\t1\n', "0f772b3004a033a6"),
        (ds.Dataset.from_jsonl, "a.json", "[1, 2]\n", "d86751367239f689"),
    ],
    ids=["plain quotes", "array"],
)
def test_a_file_that_was_misread_gets_a_new_listing(write, source, name, data, former):
    step = source_step(source(write(data, name)))
    assert step.listing != former == step.code.misread_listing


def test_an_option_that_changes_the_elements_changes_the_listing(write):
    table = write("a,b\n1,2\n", "a.csv")
    same = [{}, {"quoting": "minimal"}, {"stray_rows": "keep"}]
    others = [{"quoting": "none"}, {"stray_rows": "skip"}]
    listings = [source_step(ds.Dataset.from_csv(table, **options)).listing for options in same + others]
    assert (len(set(listings[:3])), len(set(listings))) == (1, 3)
    image = write("?", "a.png")
    assert len({source_step(ds.Dataset.from_image_folder(image, mode=mode)).listing for mode in ("RGB", None)}) == 2
