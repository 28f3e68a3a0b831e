import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import run_python, statuses

import dataservice as ds
from dataservice import errors
from dataservice.rpc import tokens

TOKEN = "-".join(["0123456789abcdef", "token"])  # not spelled out, since this file travels with datasets


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Another user's, as far as tokens go."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "state"


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["{}", "{}\n", "{}\r\n", "\n  {} \t\r\n\r\n"])
def test_a_token_file_reads_however_it_was_saved(tmp_path, monkeypatch, encoding, layout):
    (tmp_path / "token").write_bytes(layout.format(TOKEN).encode(encoding))
    monkeypatch.setenv("DATASERVICE_TOKEN_FILE", str(tmp_path / "token"))
    assert tokens.explicit().reveal() == TOKEN
    assert TOKEN not in repr(tokens.explicit())


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"\r\n", "is empty"),
        (b"hunter2", "has 7 characters"),
        (b"hunter2" * 200, "has 1400 characters"),
        (b"hunter2" * 2000, "too long"),
        (b"hunter2hunter2\nhunter2", "one line"),
        (b"hunter2hunter2\xff\xfe", "printable ASCII"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_is_refused_without_being_shown(tmp_path, data, fault):
    if data is not None:
        (tmp_path / "token").write_bytes(data)
    with pytest.raises(errors.InvalidArgument, match=fault) as caught:
        tokens.from_file(tmp_path / "token")
    assert str(tmp_path / "token") in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_all_who_make_the_personal_file_at_once_get_one_private_token(home):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: tokens.personal().reveal(), range(8)))) == 1
    (file,) = (home / "dataservice").iterdir()
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    file.chmod(0o644)
    with pytest.raises(errors.FailedPrecondition, match="other users have access"):
        tokens.personal()


def test_without_a_home_the_file_goes_in_a_temporary_folder_that_is_private(home):
    home.touch()
    folder = home.parent / f"dataservice-{os.geteuid()}"
    assert tokens.personal().reveal() == (folder / "token").read_text().strip()
    folder.chmod(0o777)
    with pytest.raises(errors.FailedPrecondition, match="other users can write"):
        tokens.personal()
    assert tokens.for_local_cluster().reveal() != tokens.for_local_cluster().reveal()


def test_a_local_cluster_lets_in_this_users_processes_and_no_others(cluster, request, monkeypatch):
    program = f"""if True:
        import dataservice as ds
        from dataservice.coordination import Agent
        (worker,) = ds.DispatcherClient({cluster.address!r}, timeout=60).get_workers()
        ds.WorkerClient(worker.address).initialize()
        Agent({cluster.address!r}, "visitor", task=0, num_tasks=1).shutdown()
    """
    run_python("-c", program, env={**os.environ, "DATASERVICE_TOKEN": TOKEN})
    request.getfixturevalue("home")
    tokens.personal()
    monkeypatch.setattr(tokens, "_remembered", {})
    with pytest.raises(errors.Unauthenticated):
        statuses(cluster)


def test_a_worker_started_by_hand_joins_a_local_cluster_and_no_token_is_stored(servers, tmp_path, monkeypatch):
    with ds.LocalCluster(0, work_dir=tmp_path) as cluster:
        servers.worker(cluster)
        monkeypatch.setenv("DATASERVICE_TOKEN", TOKEN)
        monkeypatch.setenv("THE_SAME_UNDER_ANOTHER_NAME", TOKEN)
        monkeypatch.setenv("HARMLESS", "travels-with-the-dataset")
        data = ds.Dataset.from_sequence(["HARMLESS", "THE_SAME_UNDER_ANOTHER_NAME"]).map(os.getenv)
        loader = ds.from_dataset_id(cluster, ds.register_dataset(cluster, data), timeout=60)
        assert list(loader) == ["travels-with-the-dataset", None]
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not [secret for secret in (TOKEN, cluster._token.reveal()) if secret.encode() in stored]


def test_a_token_on_the_command_line_is_refused_without_being_shown(last_words):
    words = last_words("coordination", "--token", TOKEN)
    assert ("use --token-file" in words, TOKEN in words) == (True, False)


def test_a_server_will_not_listen_beyond_loopback_without_a_token():
    if not shutil.which("unshare") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("making a network namespace needs root")
    command = ["unshare", "--net", sys.executable, "-m", "dataservice.dispatcher", "--host", "0.0.0.0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "will not listen on 0.0.0.0 without a token" in done.stderr) == (1, True)


def test_an_insecure_service_serves_strangers_who_ask_for_that(servers, request, monkeypatch):
    dispatcher = servers.dispatcher("--insecure")
    servers.start("worker", "--insecure", "--dispatcher", dispatcher.address, "--executors", 1)
    assert len(statuses(dispatcher)) == 1
    request.getfixturevalue("home")
    with pytest.raises(errors.Unauthenticated, match=r"checks no token.*DATASERVICE_INSECURE=1"):
        statuses(dispatcher)
    monkeypatch.setenv("DATASERVICE_INSECURE", "1")
    for transport in ("auto", "tcp", "grpc"):
        assert list(ds.Dataset.range(3).distribute(dispatcher.address, transport=transport, timeout=60)) == [0, 1, 2]
