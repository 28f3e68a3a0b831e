"""What the servers' processes have in common: flags, the ready line, and how they end."""

import argparse
import contextlib
import ipaddress
import logging
import math
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from dataservice import last_error, linux
from dataservice.errors import DataServiceError, FailedPrecondition, InvalidArgument
from dataservice.rpc import tls, tokens
from dataservice.rpc.addresses import join_address, split_address, uses_tls
from dataservice.rpc.handshake import INSECURE_VARIABLE, ServerAuth
from dataservice.wire.environment import TOKEN_VARIABLE

logger = logging.getLogger("dataservice")


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if low <= int(text) <= high:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")

    return parse


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def address(text: str) -> str:
    try:
        return join_address(*split_address(text), uses_tls(text))
    except InvalidArgument as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if set(text) & set(":/ "):
            raise argparse.ArgumentTypeError(f"{text!r} is not a host's name or IP address alone") from None
    return text


def refuse_token(text: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"every user can read a command line. Set {TOKEN_VARIABLE}, or use --token-file")


def parser(
    role: str, description: str, port: int, exposure: str = "run code on the workers"
) -> argparse.ArgumentParser:
    by_module = sys.argv[0].endswith(os.path.join(role, "__main__.py"))
    result = argparse.ArgumentParser(
        f"python -m dataservice.{role}" if by_module else f"dataservice {role}", description=description
    )
    result.set_defaults(exposure=exposure)
    result.add_argument(
        "--host",
        type=_host,
        default="127.0.0.1",
        help=f"the address to listen on; 0.0.0.0 for all. Beyond loopback it needs a token, "
        f"with which one can {exposure} (default: %(default)s)",
    )
    result.add_argument(
        "--port", type=whole_number(0, 65535), default=port, help="for gRPC; 0 picks a free one (default: %(default)s)"
    )
    result.add_argument(
        "--advertise",
        type=_host,
        metavar="HOST",
        help="the name under which others reach this machine (default: --host, or the host name for 0.0.0.0)",
    )
    result.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"holds the service's token (default: {TOKEN_VARIABLE}, the file named by {tokens.FILE_VARIABLE}, "
        "or on loopback a file that only this user can read)",
    )
    # Or it would pass for short for --token-file, and the error would print the token.
    result.add_argument("--token", type=refuse_token, help=argparse.SUPPRESS)
    result.add_argument(
        "--insecure", action="store_true", help=f"if no token is given, check none: whoever connects can {exposure}"
    )
    result.add_argument("--tls-cert", metavar="FILE", help=f"serve TLS with this PEM certificate (default: {tls.CERT})")
    result.add_argument("--tls-key", metavar="FILE", help=f"its private key (default: {tls.KEY})")
    result.add_argument(
        "--tls-ca", metavar="FILE", help=f"the authorities that sign the others' certificates (default: {tls.CA})"
    )
    result.add_argument(
        "--tls-mutual", action="store_true", help=f"demand a certificate of every client (default: {tls.MUTUAL}=1)"
    )
    # A socket to the program that started this process. It gets the address, and its end is this one's too.
    result.add_argument("--parent-pipe", type=int, help=argparse.SUPPRESS)
    return result


def _auth(options: argparse.Namespace, on_loopback: bool) -> ServerAuth:
    given = tokens.handed or (tokens.explicit() if options.token_file is None else tokens.from_file(options.token_file))
    if given is not None:
        return ServerAuth(given)
    if options.insecure:
        logger.warning("listening on %s without a token: whoever connects can %s", options.host, options.exposure)
        os.environ[INSECURE_VARIABLE] = "1"  # for a worker's own connections, and its executors'
        try:
            known = tokens.personal()  # by which this user's programs know it on loopback
        except FailedPrecondition:
            known = tokens.Token(secrets.token_hex(32), "memory")
        return ServerAuth(known, given=False, is_open=True)
    if not on_loopback:
        raise FailedPrecondition(
            f"will not listen on {options.host} without a token, since whoever connects could {options.exposure}. "
            f"Make one with `openssl rand -hex 32`, and give it to every server and program in {TOKEN_VARIABLE} "
            f"or in a file (--token-file, {tokens.FILE_VARIABLE}). On a network that you trust, pass --insecure"
        )
    return ServerAuth(tokens.personal(), given=False)


def export_tls_files(options: argparse.Namespace) -> None:
    """The flags go into the environment, where this process's connections and a worker's executors find them."""
    for variable, flag in {tls.CERT: options.tls_cert, tls.KEY: options.tls_key, tls.CA: options.tls_ca}.items():
        if flag == "":  # such as an unset shell variable, which must not turn TLS off
            raise InvalidArgument("the name of a TLS file is empty")
        if path := flag or os.environ.get(variable):
            os.environ[variable] = os.path.abspath(path)


def _credentials(options: argparse.Namespace) -> Any:
    if tokens.handed is not None:  # a LocalCluster stays on loopback, and the variables are for its program
        return None
    export_tls_files(options)
    if options.tls_mutual:
        os.environ[tls.MUTUAL] = "1"
    if (credentials := tls.server_credentials()) is None and options.tls_ca:
        raise InvalidArgument("--tls-ca alone would leave TLS off. A server needs --tls-cert and --tls-key too")
    return credentials


def _check_certificate(role: str, host: str) -> None:
    """Readers dial a worker by the name that it gives, but the other servers by any."""
    if not tls.names_host(host):
        fault = f"{os.environ[tls.CERT]!r} does not name the host {host}. Give a name that it has to --advertise"
        if role == "worker":
            raise InvalidArgument(fault)
        logger.warning(fault)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Shell:
    """Calls `stop` on SIGTERM, on SIGINT, and when the program that holds the parent pipe is gone."""

    def __init__(self, role: str, options: argparse.Namespace, stop: Callable[[], object]) -> None:
        self._role = role
        self._port = options.port
        self._stop = stop
        self._parent_pipe = None if options.parent_pipe is None else socket.socket(fileno=options.parent_pipe)
        if self._parent_pipe is not None:
            self._parent_pipe.setblocking(True)  # either process may have called socket.setdefaulttimeout()
        last_error.fail_on_thread_errors()
        level = logging.INFO if self._parent_pipe is None else logging.WARNING
        logging.basicConfig(level=level, format="%(asctime)s %(name)s %(levelname)s %(message)s")
        self.terminated = False
        """Whether it was SIGTERM, which leaves time for an orderly end."""
        self.has_signals = threading.current_thread() is threading.main_thread()
        if self.has_signals:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._on_signal)
        linux.allow_many_open_files()
        try:
            family, _, _, _, where = min(socket.getaddrinfo(options.host, 0, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            sys.exit(f"dataservice {role}: cannot listen on --host {options.host}: {error}")
        self.family = family
        self.host = str(where[0])
        listening = ipaddress.ip_address(self.host)
        self.advertised: str = options.advertise or (socket.gethostname() if listening.is_unspecified else self.host)
        try:
            self.auth = _auth(options, listening.is_loopback)
            """Every endpoint asks it before it reads a request."""
            self._tls_credentials = _credentials(options)
            if self._tls_credentials is not None:
                _check_certificate(role, self.advertised)
        except DataServiceError as error:
            sys.exit(f"dataservice {role}: {error}")
        self.uses_tls = self._tls_credentials is not None

    def _on_signal(self, number: int, frame: object) -> None:
        self.terminated = number == signal.SIGTERM
        self._stop()

    def try_listen(self, port: int) -> socket.socket:
        """On "::" it accepts IPv4 too, as gRPC does. Raises OSError."""
        both_families = self.host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((self.host, port), family=self.family, backlog=1024, dualstack_ipv6=both_families)

    def listen(self, port: int) -> socket.socket:
        """Ends the process if it cannot."""
        try:
            return self.try_listen(port)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            sys.exit(f"dataservice {self._role}: cannot listen on {join_address(self.host, port)}: {reason}")

    def warn_if_out_of_reach(self, dispatcher: str) -> None:
        if _is_loopback(self.advertised) and not _is_loopback(split_address(dispatcher)[0]):
            logger.warning(
                "only programs and workers on this machine can reach this worker. For others, pass --host 0.0.0.0"
            )

    def bind(self, server: Any) -> str:
        """Binds a gRPC server, and returns the address that others use."""
        self.listen(self._port).close()  # gRPC's own error does not say what is wrong
        place = join_address(self.host, self._port)
        port = (
            server.add_secure_port(place, self._tls_credentials) if self.uses_tls else server.add_insecure_port(place)
        )
        self.auth.advertised = join_address(self.advertised, port, self.uses_tls)
        return self.auth.advertised

    def read_parent_pipe(self) -> str:
        """A line from the program, which lets a worker start before its dispatcher's port is known."""
        assert self._parent_pipe is not None
        with self._parent_pipe.makefile() as lines:
            return lines.readline().strip() or sys.exit()

    def announce(self, address: str) -> None:
        if self._parent_pipe is None:
            print(f"dataservice {self._role} listening on {address}", flush=True)
            return
        with contextlib.suppress(OSError):
            self._parent_pipe.sendall(f"{address}\n".encode())

    def watch_parent_pipe(self) -> None:
        def watch(parent_pipe: socket.socket) -> None:
            with contextlib.suppress(OSError):
                parent_pipe.recv(1)
            with contextlib.suppress(RuntimeError):  # the server's event loop has closed, so it is ending already
                self._stop()

        if self._parent_pipe is not None:
            threading.Thread(target=watch, args=(self._parent_pipe,), name="parent-pipe", daemon=True).start()
