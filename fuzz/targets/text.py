"""Lines, the rows of a table, and Slurm's lists of hosts and task counts."""

from dataservice._native import lines
from dataservice.cluster import hostlist
from fuzz.target import Target, exact_bytes

_TABLES = [b'a,b,c\r\n1,"x ""y""\nz",\n\n , "\xc3\xa9",3\r4,5,6', b'"a"\n[{"b": 1}]\n']


def _cut(data, step, *options):
    cutter = lines.LineCutter(*options)
    blocks = [*(data[at : at + step] for at in range(0, len(data), step)), b""]
    return [span for block in blocks for span in cutter.cut(exact_bytes(block)).tolist()]


def _parse_lines(data):
    assert lines.count_openings(exact_bytes(data)) == data.count(b"[") + data.count(b"{")
    for options in (True,), (False, ord(","), bool(len(data) % 2)):
        assert _cut(data, 2 + len(data) // 8, *options) == _cut(data, len(data) + 1, *options)


def _parse_row(data):
    row, spaced = exact_bytes(data), bool(len(data) % 2)
    fields = lines.split_row(row, ord(","), spaced)
    assert list(lines.read_rows([row], ord(","), spaced, ["a", "b", "c"], 4)[0].values()) == fields[:3]


def _parse_hosts(data):
    hosts = hostlist.expand_hosts(data.decode(errors="surrogateescape"))
    assert len(hosts) <= hostlist.MAX_HOSTS
    assert max(map(len, hosts), default=0) <= hostlist.MAX_NAME


def _parse_counts(data):
    assert len(hostlist.expand_counts(data.decode(errors="surrogateescape"))) <= hostlist.MAX_HOSTS


_TABLE_WORDS = [b'"', b'""', b",", b" ", b"\r", b"\n", b"\r\n"]
_SLURM_WORDS = [b"[", b"]", b",", b"-", b"0", b"9" * 19, b"[0-9]", b"(x", b")", b" ", "²".encode()]

TARGETS = {
    "lines": Target(_parse_lines, lambda: _TABLES, 500, words=_TABLE_WORDS),
    "row": Target(
        _parse_row,
        lambda: [b"a,b,c", b'1,"x ""y""",', b'"\xc3\xa9", b,"",'],
        2000,
        words=_TABLE_WORDS,
        refusals=(ValueError, UnicodeDecodeError),
    ),
    "hosts": Target(_parse_hosts, lambda: [b"n[08-11,3],gpu", b"r[1-2]c[0-3]n[1,5].x b"], 1000, words=_SLURM_WORDS),
    "counts": Target(_parse_counts, lambda: [b"3(x2),2,1"], 300, words=_SLURM_WORDS),
}
