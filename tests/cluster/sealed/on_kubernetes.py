"""The resolver and the manifests, on a real API server. There is no kubelet, so the tests do its part."""

import base64
import contextlib
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from support.isolation import add_hosts
from support.processes import wait_until

import dataservice as ds
from dataservice import errors
from dataservice.cluster import KubernetesClusterResolver, kubernetes
from dataservice.cluster.resolve import resolve_dispatcher

MANIFESTS = Path(__file__).parents[3] / "deploy/kubernetes"
ACCOUNT = Path("/run/secrets/kubernetes.io/serviceaccount")
ADDRESSES = {"api": "192.0.2.1", "dataservice": "192.0.2.2", "worker": "192.0.2.3"}
ADMIN, TOKEN = os.urandom(16).hex(), os.urandom(16).hex()


def kubectl(*arguments, objects=None):
    listing = objects and json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    command = ["kubectl", "--kubeconfig=/run/kubeconfig", "--warnings-as-errors", *arguments]
    done = subprocess.run(command, input=listing, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def certificate(name):
    subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{ADDRESSES['api']}"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"/run/{name}.key"]
    subprocess.run(["openssl", "req", "-x509", *subject, *key, "-out", f"/run/{name}.crt"], check=True)


def is_up(server, trust):
    time.sleep(0.2)  # each question costs the starting server a handshake
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{server}/readyz", timeout=30, context=trust):
        return True


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def thing(kind, name, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}}


@pytest.fixture(scope="module", autouse=True)
def applied(tmp_path_factory):
    """The manifests' objects by kind, as the server stored them. The servers end with the namespace."""
    add_hosts(tmp_path_factory.mktemp("hosts"), ADDRESSES)
    certificate("api")
    Path("/run/tokens").write_text(f"{ADMIN},admin,admin,system:masters\n")
    server = f"https://{ADDRESSES['api']}:6443"
    settings = {
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": "/run/api.crt"}}],
        "users": [{"name": "test", "user": {"token": ADMIN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "ours"}}],
        "current-context": "test",
    }
    Path("/run/kubeconfig").write_text(json.dumps(settings))
    subprocess.Popen(["etcd", "--data-dir=/run/etcd"], stderr=subprocess.DEVNULL)
    wait_until(lambda: is_listening("127.0.0.1", 2379), 120)
    flags = f"""--etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESSES["api"]} --cert-dir=/run/certs
        --tls-cert-file=/run/api.crt --tls-private-key-file=/run/api.key --token-auth-file=/run/tokens
        --authorization-mode=RBAC --service-cluster-ip-range=198.51.100.0/24 --service-account-issuer={server}
        --service-account-key-file=/run/api.crt --service-account-signing-key-file=/run/api.key"""
    api = subprocess.Popen(["kube-apiserver", *flags.split()])
    trust = ssl.create_default_context(cafile="/run/api.crt")
    wait_until(lambda: api.poll() is not None or is_up(server, trust), 120)
    assert api.poll() is None
    strictest = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    spaces = [thing("Namespace", name, labels=strictest) for name in ("ours", "theirs")]
    accounts = [thing("ServiceAccount", "default", namespace=name) for name in ("ours", "theirs")]
    secret = {**thing("Secret", "dataservice-token"), "stringData": {"token": f"{TOKEN}\n"}}
    kubectl("create", "-f-", objects=[*spaces, *accounts, secret])
    stored = json.loads(kubectl("apply", "--validate=strict", "--output=json", "-k", MANIFESTS))["items"]
    return {item["kind"]: item for item in stored}


@pytest.fixture(scope="module")
def account_token():
    return kubectl("create", "token", "dataservice-resolver")


@pytest.fixture
def in_pod(account_token, monkeypatch):
    ACCOUNT.mkdir(parents=True, exist_ok=True)
    (ACCOUNT / "token").write_text(account_token)
    (ACCOUNT / "namespace").write_text("ours")
    shutil.copy("/run/api.crt", ACCOUNT / "ca.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", ADDRESSES["api"])
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")


def pod(workload, name, **metadata):
    """What the workload's controller would make."""
    template = json.loads(json.dumps(workload["spec"]["template"]))
    for claim in (each["metadata"]["name"] for each in workload["spec"].get("volumeClaimTemplates", ())):
        template["spec"]["volumes"].append({"name": claim, "persistentVolumeClaim": {"claimName": claim}})
    return {**thing("Pod", name, **{"labels": template["metadata"]["labels"], **metadata}), "spec": template["spec"]}


def report(name, ip, ready=True, namespace="ours"):
    conditions = [{"type": "Ready", "status": str(ready)}]
    patch = json.dumps({"status": {"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}})
    kubectl("patch", "pod", name, f"--namespace={namespace}", "--subresource=status", f"--patch={patch}")


def run_container(servers, spec, ip, folder):
    """Runs the pod's command with its variables and its secret, and returns once its probes pass."""
    (container,), volumes = spec["containers"], {volume["name"]: volume for volume in spec["volumes"]}
    variables = {}
    for each in container["env"]:
        source = each.get("valueFrom", {})
        if "fieldRef" in source:
            each["value"] = {"status.podIP": ip}[source["fieldRef"]["fieldPath"]]
        if "resourceFieldRef" in source:
            kind, resource = source["resourceFieldRef"]["resource"].split(".")
            each["value"] = container["resources"][kind][resource]
        variables[each["name"]] = each["value"]
    flags = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], flag) for flag in container["args"]]
    for mount in container["volumeMounts"]:
        if secret := volumes[mount["name"]].get("secret"):
            os.makedirs(mount["mountPath"], exist_ok=True)
            for key, data in json.loads(kubectl("get", "secret", secret["secretName"], "-ojson"))["data"].items():
                Path(mount["mountPath"], key).write_bytes(base64.b64decode(data))
                Path(mount["mountPath"], key).chmod(secret["defaultMode"])
        else:
            flags = [flag.replace(mount["mountPath"], str(folder)) for flag in flags]
    command = [{"python": sys.executable}.get(word, word) for word in container["command"]]
    process = servers.enter_context(subprocess.Popen([*command, *flags], env={**os.environ, **variables}))
    servers.callback(process.kill)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    probed = [ports[container[f"{kind}Probe"]["tcpSocket"]["port"]] for kind in ("startup", "readiness", "liveness")]
    wait_until(lambda: all(is_listening(ip, port) for port in [*probed, *ports.values()]), 120)
    assert all(is_listening("127.0.0.1", port) for port in ports.values())  # where kubectl port-forward dials
    return process


def test_the_manifests_refer_to_one_another(applied):
    target = applied["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert applied[target["kind"]]["metadata"]["name"] == target["name"]
    dispatcher, service = applied["StatefulSet"]["spec"]["template"], applied["Service"]["spec"]
    assert service["selector"] == dispatcher["metadata"]["labels"]
    ports = [(port["name"], port["containerPort"]) for port in dispatcher["spec"]["containers"][0]["ports"]]
    assert [(port["targetPort"], port["port"]) for port in service["ports"]] == ports
    assert applied["Service"]["metadata"]["name"] in ADDRESSES


@pytest.mark.usefixtures("in_pod")
def test_the_manifests_pods_are_found_once_ready_and_serve_a_trainer(applied, servers, tmp_path, monkeypatch, caplog):
    dispatcher, worker = pod(applied["StatefulSet"], "dispatcher-0"), pod(applied["Deployment"], "worker")
    kubectl("create", "-f-", objects=[dispatcher, worker])
    processes = [
        run_container(servers, worker["spec"], ADDRESSES["worker"], tmp_path),
        run_container(servers, dispatcher["spec"], ADDRESSES["dataservice"], tmp_path),
    ]
    address = resolve_dispatcher("kubernetes", pause=lambda _: report("dispatcher-0", ADDRESSES["dataservice"]))
    assert "waiting for a dispatcher" in caplog.text
    report("worker", ADDRESSES["worker"])
    found = KubernetesClusterResolver().cluster_spec().as_dict()
    assert found == {"dispatcher": ["192.0.2.2:5050"], "worker": ["192.0.2.3:5051"]}
    monkeypatch.setenv("DATASERVICE_TOKEN", TOKEN)
    data = ds.Dataset.range(30).shuffle().map(lambda x: x + 1)
    with data.distribute(address, transport="tcp", timeout=120) as loader:
        assert list(loader) == list(data)
    assert any((tmp_path / "state").iterdir())
    for process in processes:
        process.terminate()
        assert process.wait(120) == 0


@pytest.mark.usefixtures("in_pod")
def test_only_the_ready_pods_of_one_namespace_are_listed_across_pages(applied, monkeypatch):
    names = ["w-10", "w-9", "w-2", "w-unready", "w-pending"]
    pods = [pod(applied["Deployment"], name, labels={"set": "a"}) for name in names]
    del pods[0]["spec"]["containers"][0]["ports"]
    pods.append(pod(applied["Deployment"], "w-leaving", labels={"set": "a"}, finalizers=["example.com/hold"]))
    pods.append(pod(applied["Deployment"], "w-1", labels={"set": "a"}, namespace="theirs"))
    pods.append(pod(applied["Deployment"], "w-3", labels={"set": "b"}))
    kubectl("create", "-f-", objects=pods)
    for name, ip in {"w-10": "10.0.0.1", "w-9": "fd00::9", "w-2": "10.0.0.2", "w-3": "10.0.0.3"}.items():
        report(name, ip)
    report("w-unready", "10.0.0.4", ready=False)
    report("w-leaving", "10.0.0.5")
    report("w-1", "10.0.0.6", namespace="theirs")
    kubectl("delete", "pod", "w-leaving", "--wait=false")
    monkeypatch.setattr(kubernetes, "PAGE_SIZE", 2)
    resolver = KubernetesClusterResolver({"a": "set=a", "none": "set=c"}, port=7)
    expected = {"a": ["10.0.0.2:5051", "[fd00::9]:5051", "10.0.0.1:7"], "none": []}
    assert resolver.cluster_spec().as_dict() == expected
    assert resolve_dispatcher("kubernetes://set in (b, c)") == "10.0.0.3:5051"

    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(errors.FailedPrecondition, match="kubeconfig file, and this is not a pod"):
        resolver.cluster_spec()
    monkeypatch.setenv("KUBECONFIG", "/run/kubeconfig")
    assert resolver.cluster_spec().as_dict() == expected
    assert KubernetesClusterResolver({"a": "set=a"}, namespace="theirs").cluster_spec().num_tasks("a") == 1


@pytest.mark.usefixtures("in_pod")
def test_each_refusal_names_its_cause(monkeypatch):
    def refused(kind, words, *jobs, **options):
        with pytest.raises(kind, match=words):
            KubernetesClusterResolver(*jobs, **options).cluster_spec()

    refused(errors.InvalidArgument, r"'set in \('", {"a": "set in ("})
    refused(errors.FailedPrecondition, "dataservice-resolver.*theirs.*Role that may list pods", namespace="theirs")
    (ACCOUNT / "token").write_text("expired")
    refused(errors.FailedPrecondition, "Unauthorized")
    certificate("other")
    shutil.copy("/run/other.crt", ACCOUNT / "ca.crt")
    refused(errors.FailedPrecondition, "certificate verify failed")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    refused(errors.Unavailable, "cannot reach the Kubernetes API server at https://192.0.2.1:1")
    (ACCOUNT / "token").unlink()
    refused(errors.FailedPrecondition, "this pod's service account")
