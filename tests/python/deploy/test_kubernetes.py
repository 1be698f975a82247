"""The manifests, applied to a real API server."""

import json
import os
import subprocess

import pytest

from daemon import ROOT, wait_until
from pod import OVERLAYS, render, template_of
from programs import free_ports, need, run, serving


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl", "openssl")
    folder = tmp_path_factory.mktemp("cluster")
    clients, peers, port = free_ports(3)
    store = f"http://127.0.0.1:{clients}"
    token = os.urandom(16).hex()
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "key", 2048)
    command = ["kubectl", "--kubeconfig=/dev/null", f"--cache-dir={folder}", f"--token={token}"]
    command += [f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify"]

    with (
        serving(
            folder / "etcd.log",
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
        ),
        serving(
            folder / "apiserver.log",
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
            # It wants an account that only a controller would make.
            "--disable-admission-plugins=ServiceAccount",
        ),
    ):
        ready = [*command, "get", "--raw=/readyz"]
        wait_until(
            lambda: not subprocess.run(ready, capture_output=True, check=False).returncode, 120
        )

        def call(*arguments, given=None):
            text = given and json.dumps(given)
            return run(*command, "--warnings-as-errors", *arguments, input=text)

        kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        call("create", "-f-", given=kind | {"metadata": {"name": "nvidia"}})
        yield call


def create_pod(kubectl, namespace, template):
    """As a controller would. Admission looks at pods, not at what makes them."""
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"], "metadata": {"name": "pod"}}
    return kubectl("create", "--namespace", namespace, "-f-", given=pod)


def make_namespace(kubectl, name, level):
    kubectl("create", "namespace", name)
    kubectl("label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_admits_each_overlay_and_its_pod(kubectl, overlay):
    namespace = "commd" if overlay == "node" else overlay
    if overlay != "node":
        needs_more = overlay in ("node-engine", "rdma")
        make_namespace(kubectl, overlay, "privileged" if needs_more else "restricted")
    folder = ROOT / "deploy/kubernetes" / overlay
    kubectl("apply", "--validate=strict", "--namespace", namespace, "-k", folder)
    objects = render(overlay)
    assert create_pod(kubectl, namespace, template_of(objects)) == "pod/pod created\n"

    spec = template_of(objects)["spec"]
    for claim in spec.get("resourceClaims", []):
        kubectl("get", "-n", namespace, "resourceclaimtemplate", claim["resourceClaimTemplateName"])
    for container in spec["initContainers"] + spec["containers"]:
        assert "cpu" not in container.get("resources", {}).get("limits", {})
        if container["name"] == "commd":
            assert container["resources"]["requests"]["cpu"].isdigit()


def test_that_server_would_refuse_more_privilege(kubectl):
    make_namespace(kubectl, "strict", "restricted")
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        create_pod(kubectl, "strict", template_of(render("node-engine")))


def test_under_mps_the_daemon_has_the_engines_uid_and_claim_and_a_core_for_each_gpu():
    objects = render("mps")
    spec = template_of(objects)["spec"]
    daemon, engine = spec["initContainers"][1], spec["containers"][0]
    assert daemon["securityContext"]["runAsUser"] == engine["securityContext"]["runAsUser"]
    assert daemon["resources"]["claims"] == engine["resources"]["claims"]
    (request,) = objects["ResourceClaimTemplate"]["spec"]["spec"]["devices"]["requests"]
    assert int(daemon["resources"]["requests"]["cpu"]) == request["exactly"]["count"] + 1
