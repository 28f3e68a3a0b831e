"""The live page in a real browser, and the port that it takes. Both run where only loopback exists."""

from pathlib import Path

import pytest
from support.browser import CHROMIUM
from support.isolation import run_offline, run_sealed

pytestmark = pytest.mark.long

PORTS = """
    import socket, sys
    sys.path.insert(0, TESTS)
    from support.page import page_ports
    from support.processes import Servers

    with Servers() as servers, socket.create_server(("127.0.0.1", 5080)):
        assert len(page_ports(servers.start("dispatcher")) - {5080}) == 1
        assert page_ports(servers.dispatcher("--page-port", 5081)) == {5081}
        assert page_ports(servers.dispatcher("--no-page")) == set()
"""


def run(folder, script):
    run_offline(folder, script.replace("TESTS", repr(str(Path(__file__).parents[1]))))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_page_tells_an_operator_what_happens_in_a_service(tmp_path):
    run_sealed(tmp_path, Path(__file__).parent / "sealed" / "in_browser.py")


def test_the_page_takes_the_port_that_it_is_given_or_else_any_that_is_free(tmp_path):
    run(tmp_path, PORTS)
