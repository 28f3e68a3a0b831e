"""Finds a dispatcher's page, and asks it for things."""

import contextlib
import http.client

import psutil

from dataservice.rpc.addresses import split_address


def page_ports(dispatcher):
    ports = {one.laddr.port for one in psutil.Process(dispatcher.pid).net_connections() if one.status == "LISTEN"}
    return ports - {split_address(dispatcher.address)[1]}


def page_port(dispatcher):
    (port,) = page_ports(dispatcher)
    return port


def ask(port, path, token=None, method="GET", body=None, context=None, **headers):
    """The response, with its body as `text`."""
    if context is None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    else:
        connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=60, context=context)
    with contextlib.closing(connection):
        connection.request(
            method, path, body, headers | ({} if token is None else {"Authorization": f"Bearer {token}"})
        )
        response = connection.getresponse()
        response.text = response.read().decode()
    return response
