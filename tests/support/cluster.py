"""A real control plane on loopback. It has no nodes, so a test plays the kubelet."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from support.ports import free_ports
from support.real_server import running

BIN = Path(__file__).parents[2] / ".venv-kubernetes" / "bin"
_READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


class Cluster:
    def __init__(self, folder):
        self.variables = os.environ | {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "NO_PROXY": "127.0.0.1",
        }
        self.router_configs = {}  # by pod, as each read them when it started

    def run(self, *words, text=None):
        words = ["kubectl", *map(str, words)]
        return subprocess.run(words, env=self.variables, input=text, capture_output=True, text=True)

    def kubectl(self, *words, text=None):
        done = self.run(*words, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "-o", "json"))["items"]

    def start(self, pod):
        name = pod["metadata"]["name"]
        if pod["spec"]["containers"][0]["name"] == "litellm":
            maps = {each["metadata"]["name"]: each["data"] for each in self.get("configmaps")}
            sources = pod["spec"]["volumes"][0]["projected"]["sources"]
            texts = [text for each in sources for text in maps[each["configMap"]["name"]].values()]
            self.router_configs[name] = [e for t in texts for e in yaml.safe_load(t)["model_list"]]
        self.run("patch", "pod", name, "--subresource=status", "-p", json.dumps(_READY))


def is_ready(pod):
    return any(each["type"] == "Ready" for each in pod["status"].get("conditions", ()))


@contextmanager
def control_plane(folder):
    port, token, cluster = free_ports(3), secrets.token_hex(16), Cluster(folder)
    client, peer = (f"http://127.0.0.1:{port + n}" for n in (1, 2))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(yaml.dump(config))
    lines = {
        "etcd": f"--data-dir data --listen-client-urls {client} --advertise-client-urls {client} "
        f"--listen-peer-urls {peer}",
        "kube-apiserver": f"--etcd-servers {client} --bind-address 127.0.0.1 --secure-port {port} "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certs "
        "--token-auth-file tokens --authorization-mode RBAC --service-account-issuer test "
        "--service-account-key-file key --service-account-signing-key-file key "
        "--service-cluster-ip-range 10.0.0.0/24 --disable-admission-plugins ServiceAccount",
        "kube-controller-manager": "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false "
        "--controllers deployment,replicaset,garbagecollector",
    }
    with ExitStack() as stack:
        for program, line in lines.items():
            stack.enter_context(
                running(
                    ["env", "-C", folder, program, *line.split()],
                    cluster.variables,
                    folder / f"{program}.log",
                    lambda p=program: (
                        p == "etcd" or not cluster.run("get", "--raw=/readyz").returncode
                    ),
                )
            )
        yield cluster
