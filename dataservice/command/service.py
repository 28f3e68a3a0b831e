"""How a subcommand names a service, and calls its dispatcher."""

import argparse
import contextlib
import os
from typing import Any

from dataservice import serving
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.cluster.resolver import ClusterResolver
from dataservice.errors import DataServiceError
from dataservice.rpc import tls, tokens
from dataservice.rpc.addresses import join_address, split_address
from dataservice.rpc.channel import Channel
from dataservice.wire.environment import TOKEN_VARIABLE


def _dispatcher(text: str) -> str | ClusterResolver:
    with contextlib.suppress(argparse.ArgumentTypeError):
        return serving.address(text)
    from dataservice.cluster.resolve import resolver_named  # loads every resolver

    try:
        return resolver_named(text)
    except DataServiceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parser(command: str, description: str, dispatcher: str | None = "127.0.0.1:5050") -> argparse.ArgumentParser:
    """Without a `dispatcher`, the default is the embedded cluster, and patience has no end."""
    result = argparse.ArgumentParser(f"dataservice {command}", description=description)
    service = result.add_argument_group("the service")
    service.add_argument(
        "--dispatcher",
        type=_dispatcher,
        default=dispatcher,
        metavar="HOST:PORT",
        help="with grpc+tls:// in front for TLS; or a resolver that finds it, such as slurm, ray or kubernetes "
        f"(default: {dispatcher or 'start workers on this machine'})",
    )
    service.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"holds its token (default: {TOKEN_VARIABLE}, the file named by {tokens.FILE_VARIABLE}, "
        "or this user's own)",
    )
    service.add_argument("--token", type=serving.refuse_token, help=argparse.SUPPRESS)
    service.add_argument(
        "--tls-ca", metavar="FILE", help=f"the authorities that sign its certificates (default: {tls.CA})"
    )
    service.add_argument("--tls-cert", metavar="FILE", help=f"a certificate, for mutual TLS (default: {tls.CERT})")
    service.add_argument("--tls-key", metavar="FILE", help=f"its private key (default: {tls.KEY})")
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
    serving.export_tls_files(options)
    if isinstance(options.dispatcher, ClusterResolver):
        from dataservice.cluster.resolve import await_dispatcher

        options.dispatcher = await_dispatcher(options.dispatcher, options.timeout)
    if options.dispatcher and (options.tls_ca or options.tls_cert):
        options.dispatcher = join_address(*split_address(options.dispatcher), tls=True)
    return options


class Service:
    def __init__(self, options: argparse.Namespace) -> None:
        self._channel = Channel("Dispatcher", options.dispatcher, renews=True)
        self.address = self._channel.address
        self.timeout: float = options.timeout

    def overview(self, explained: bool = False) -> pb.Overview:
        request = pb.GetOverviewRequest(explained=explained)
        return self._channel.call("GetOverview", request, pb.Overview, self.timeout)

    def order(self, name: str, request: Any) -> None:
        self._channel.call(name, request, pb.Empty, self.timeout)

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
