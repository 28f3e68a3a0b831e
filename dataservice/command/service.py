"""How a subcommand names a service, and calls its dispatcher."""

import argparse
import os
from typing import Any

from dataservice import serving
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.rpc import tokens
from dataservice.rpc.channel import Channel
from dataservice.wire.environment import TOKEN_VARIABLE


def parser(command: str, description: str, dispatcher: str | None = "127.0.0.1:5050") -> argparse.ArgumentParser:
    """Without a `dispatcher`, the default is the embedded cluster, and patience has no end."""
    result = argparse.ArgumentParser(f"dataservice {command}", description=description)
    service = result.add_argument_group("the service")
    service.add_argument(
        "--dispatcher",
        type=serving.address,
        default=dispatcher,
        metavar="HOST:PORT",
        help=f"with grpc+tls:// in front for TLS (default: {dispatcher or 'start workers on this machine'})",
    )
    service.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"holds its token (default: {TOKEN_VARIABLE}, the file named by {tokens.FILE_VARIABLE}, "
        "or this user's own)",
    )
    service.add_argument("--token", type=serving.refuse_token, help=argparse.SUPPRESS)
    service.add_argument(
        "--timeout",
        type=serving.seconds,
        default=dispatcher and 30.0,
        metavar="SECONDS",
        help="the longest wait for " + ("it (default: %(default)g)" if dispatcher else "an element (default: none)"),
    )
    return result


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.token_file is not None:
        tokens.from_file(options.token_file)
        os.environ.pop(TOKEN_VARIABLE, None)
        os.environ[tokens.FILE_VARIABLE] = os.path.abspath(options.token_file)
    return options


class Service:
    def __init__(self, options: argparse.Namespace) -> None:
        self._channel = Channel("Dispatcher", options.dispatcher, renews=True)
        self.address = self._channel.address
        self.timeout: float = options.timeout

    def overview(self) -> pb.Overview:
        return self._channel.call("GetOverview", pb.GetOverviewRequest(), pb.Overview, self.timeout)

    def order(self, name: str, request: Any) -> None:
        self._channel.call(name, request, pb.Empty, self.timeout)

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
