"""What a client gives away to, and believes of, a server that is not the one it wants."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import statuses

import dataservice as ds
from dataservice import errors
from dataservice._protos.dispatcher_pb2 import GetWorkersResponse
from dataservice.rpc import checksums, handshake
from dataservice.rpc.connection import connect
from dataservice.rpc.handshake import ClientAuth, ServerAuth
from dataservice.rpc.tokens import Token

TOKEN = Token("a-token-for-handshakes", "a test")
OURS, THEIRS = "a" * 32, "b" * 32


def answer(challenge, service="Worker", address="127.0.0.1:1", token=TOKEN):
    return ClientAuth(token).answer(challenge, service, OURS, "worker", address)


def test_a_proof_is_good_for_one_service_and_one_life_of_one_server():
    auth = ServerAuth(TOKEN)
    credentials = answer(auth.challenge("Worker", OURS, THEIRS))
    assert auth.signature("Worker", OURS, THEIRS, credentials.proof) == credentials.signature
    assert auth.signature("Dispatcher", OURS, THEIRS, credentials.proof) is None
    assert auth.signature("Worker", OURS, "c" * 32, credentials.proof) is None
    assert not any(
        auth.signature("Worker", OURS, THEIRS, part) for part in auth.challenge("Worker", OURS, THEIRS).split(",")
    )


@given(st.integers(0, 8 * handshake.CHALLENGE_SIZE - 1))
def test_a_damaged_challenge_never_passes_for_a_wrong_token(bit):
    challenge = bytearray(ServerAuth(TOKEN).challenge("Worker", OURS, THEIRS).encode())
    challenge[bit // 8] ^= 1 << bit % 8
    with pytest.raises(errors.DataLoss):
        answer(challenge.decode("latin-1"))


def test_a_server_without_a_token_is_believed_only_on_another_host_and_by_a_client_without_one():
    challenge = ServerAuth(Token("x" * 16, ""), is_open=True).challenge("Worker", OURS, THEIRS)
    assert answer(challenge, address="192.0.2.1:1", token=None) == handshake.Credentials()
    for address, token in (("127.0.0.1:1", None), ("192.0.2.1:1", TOKEN)):
        with pytest.raises(errors.Unauthenticated, match="checks no token"):
            answer(challenge, address=address, token=token)


def test_a_reader_notices_that_it_was_led_to_another_worker(holder, transport):
    with pytest.raises(errors.Unavailable, match="another server answers"):
        connect(statuses(holder.dispatcher)[0].endpoints, transport, None, advertised="127.0.0.1:1")


def test_a_server_that_has_lost_the_token_is_not_sent_it_and_is_not_believed(monkeypatch):
    """As when a stranger takes the port between the handshake and a call."""
    monkeypatch.setenv("DATASERVICE_TOKEN", TOKEN.reveal())
    seen, auths = [], [ServerAuth(Token("x" * 16, "")), ServerAuth(TOKEN)]

    def greet(request, context):
        seen.append(metadata := dict(context.invocation_metadata()))
        challenge = auths.pop().challenge("/dataservice.v1.Dispatcher", metadata[handshake.NONCE_KEY], THEIRS)
        context.set_trailing_metadata([(handshake.CHALLENGE_KEY, challenge)])
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "")

    def get_workers(request, context):
        seen.append(dict(context.invocation_metadata()))
        return checksums.serialize(GetWorkersResponse())

    methods = {"Greet": greet, "GetWorkers": get_workers}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    with ThreadPoolExecutor(1) as thread:
        server = grpc.server(thread, [grpc.method_handlers_generic_handler("dataservice.v1.Dispatcher", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with ds.DispatcherClient(f"127.0.0.1:{port}", timeout=60) as client:
                for error in (errors.DataLoss, errors.Unauthenticated):
                    with pytest.raises(error):
                        client.get_workers()
        finally:
            server.stop(None).wait()
    assert (len(seen), TOKEN.reveal() in repr(seen)) == (3, False)
