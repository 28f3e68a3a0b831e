"""dataservice inspect"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

from dataservice import serving
from dataservice.client.ranks import REMAINDERS
from dataservice.command import target
from dataservice.command.terminal import tame, tame_lines
from dataservice.dataset.state.samples import Sample
from dataservice.errors import InvalidArgument, NotFound

_STATE_KEYS = {"version", "epoch", "position", "pipeline", "cursor", "crc"}
_ZIP_START = b"PK\x03\x04"
_MAX_NUMBER = 1 << 40


def _read_checkpoint(path: Path) -> Any:
    """JSON, or the tensors and plain values of a `torch.save`. No code in the file runs."""
    if not path.is_file():
        raise NotFound(f"there is no file {str(path)!r}")
    with path.open("rb") as file:
        is_from_torch = file.read(len(_ZIP_START)) == _ZIP_START
    try:
        if is_from_torch:
            import torch

            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return json.loads(path.read_bytes())
    except Exception as error:
        raise InvalidArgument(
            f"{path} is neither JSON nor a torch.save of plain values: {error!s:.200}. "
            "Save the state by itself, with json.dump(loader.state_dict(), file)"
        ) from error


def _states_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [value] if value.keys() >= _STATE_KEYS else _states_in(list(value.values()))
    return [state for part in value for state in _states_in(part)] if isinstance(value, (list, tuple)) else []


def _state_in(path: Path) -> Any:
    first, *others = _states_in(_read_checkpoint(path)) or [None]
    if first is None or any(other != first for other in others):
        count = "no" if first is None else "more than one"
        raise InvalidArgument(f"{path} holds {count} loader's state. Save one state_dict() by itself, as JSON")
    return first


def _table(samples: list[Sample]) -> str:
    """Without the columns that no sample has."""
    names = ["source", "shard", "index", "offset", "file"]
    names = [name for name in names if any(getattr(sample, name) not in (None, "") for sample in samples)]
    rows = [names]
    for sample in samples:
        values = (getattr(sample, name) for name in names)
        rows.append(["-" if value is None else tame(str(value)) for value in values])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main() -> None:
    parser = target.plain_parser("inspect", "Names the records of one step of a run, from a checkpoint of that run.")
    number = serving.whole_number(0, _MAX_NUMBER)
    parser.add_argument("--state", type=Path, metavar="FILE", help="JSON or a torch.save that holds the loader's state")
    parser.add_argument("--step", type=number, required=True, metavar="N", help="counted from 0 in its epoch")
    parser.add_argument("--epoch", type=number, metavar="N", help="default: the epoch of the state")
    parser.add_argument("--ranks", type=serving.whole_number(1, 1 << 20), default=1, metavar="N", help="of the run")
    parser.add_argument("--rank", type=number, metavar="N", help="show only this rank's batch")
    parser.add_argument("--remainder", choices=REMAINDERS, default="auto", help="as the run gave it to distribute()")
    parser.add_argument("--batch", action="store_true", help="also compute the batch, and print it")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each record")
    options = parser.parse_args()
    if options.rank is not None and options.rank >= options.ranks:
        parser.error(f"--rank {options.rank} needs the run's number of ranks, as in --ranks {options.rank + 1}")
    if options.batch and options.json:
        parser.error("--batch cannot be printed as JSON")

    state = None if options.state is None else _state_in(options.state)
    epoch = state["epoch"] if options.epoch is None and state is not None else options.epoch
    dataset = target.load(options.dataset)
    for rank in range(options.ranks) if options.rank is None else [options.rank]:
        share = {"num_consumers": options.ranks, "consumer_index": rank, "remainder": options.remainder}
        with dataset.distribute(executors=0, **share) as loader:
            if state is not None:
                loader.load_state_dict(state)
            samples = loader.samples(options.step, epoch=epoch)
            if options.json:
                sys.stdout.writelines(json.dumps(dataclasses.asdict(one) | {"rank": rank}) + "\n" for one in samples)
                continue
            print(f"step {options.step}, rank {rank} of {options.ranks}: {len(samples):,} records")
            print(_table(samples))
            if options.batch:
                print(tame_lines(repr(loader.replay(options.step, epoch=epoch))))
