"""The files that `recipe render` writes for Compose and Kubernetes, and the options that shape them."""

import pytest
from kubernetes_validate import ValidationError, validate

from tests.support.containers import (
    EVERY_PRESET,
    KEY,
    compose_config,
    containers,
    here,
    kubernetes_objects,
    pod_templates,
    render,
)
from tests.support.full_size import label
from vllm_ascend_k3.cli import main

# The first that LeaderWorkerSet runs on without a feature gate, and a current one.
VERSIONS = ("1.27", "1.37")


def objects(*arguments):
    return kubernetes_objects(render(*arguments, "--format=kubernetes"))


def check_schemas(found, version):
    """No package has LeaderWorkerSet's own schema. Most of one is its two pod templates."""
    groups = [x for x in found if x["kind"] == "LeaderWorkerSet"]
    templates = [{"apiVersion": "v1", "kind": "PodTemplate", "template": x} for x, _ in pod_templates(groups)]
    for each in [x for x in found if x not in groups] + templates:
        validate(each, version, strict=True)


@pytest.mark.parametrize(("name", "point"), EVERY_PRESET, ids=label)
def test_every_preset_fits_the_schemas_of_kubernetes(name, point):
    found = objects(*here(name, point))
    check_schemas(found, VERSIONS[-1])
    assert len({(x["kind"], x["metadata"]["name"]) for x in found}) == len(found)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_part_fits_the_schemas_and_they_do_refuse_a_wrong_field(version):
    found = objects("a3-xpyd", f"--set=options.api_key={KEY}", "--set=store.backend=memcache")
    check_schemas(found, version)
    [group, _] = (x["spec"]["leaderWorkerTemplate"] for x in found if x["kind"] == "LeaderWorkerSet")
    group["workerTemplate"]["spec"]["hostNetworks"] = True
    with pytest.raises(ValidationError, match="hostNetworks"):
        check_schemas(found, version)


def test_only_a_server_that_spans_nodes_is_a_leader_worker_set_and_only_the_entry_has_a_service():
    found = objects("a3-xpyd", "--point=throughput", "--name=chat", "--set=cluster.port=9000")
    *workloads, service, endpoints = found
    assert [(x["metadata"]["name"], x["kind"]) for x in workloads] == [
        ("chat-store", "Deployment"),
        *((f"chat-{name}", "LeaderWorkerSet") for name in ("prefill-0", "prefill-1", "decode")),
        ("chat-router", "Deployment"),
        ("chat-nginx", "Deployment"),
    ]
    assert endpoints["metadata"]["labels"]["kubernetes.io/service-name"] == service["metadata"]["name"]
    assert service["spec"] == {"ports": [{"name": "http", "port": 9000}]}
    assert (endpoints["ports"], endpoints["endpoints"]) == (
        service["spec"]["ports"],
        [{"addresses": ["192.0.2.1"]}],
    )
    assert [x["kind"] for x in objects("a3-1node")] == ["Deployment"]  # It listens on loopback.


@pytest.mark.parametrize(
    ("arguments", "image", "limits"),
    [
        (["a3-4node"], "vllm-ascend-k3:a3", {"huawei.com/Ascend910": 16}),
        (["a5-4node"], "vllm-ascend-k3:a5", {"huawei.com/npu": 8}),
        (
            ["a3-1node", "--image=h:5000/k3:1", "--npu-resource=huawei.com/ascend-1980"],
            "h:5000/k3:1",
            {"huawei.com/ascend-1980": 16},
        ),
    ],
)
def test_pods_ask_for_the_chip_s_image_and_npus(arguments, image, limits):
    found = [x for template, _ in pod_templates(objects(*arguments)) for x in template["spec"]["containers"]]
    assert found and all((x["image"], x["resources"]["limits"]) == (image, limits) for x in found)


def first_container(*arguments):
    return objects(*arguments)[0]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(("setting", "seconds"), [("null", 4 * 3600), ("90000", 90000)])
def test_no_probe_ends_a_server_before_vllm_would(setting, seconds):
    changes = [f"--set=environment.VLLM_ENGINE_READY_TIMEOUT_S={setting}"] * (setting != "null")
    probe = first_container("a3-1node", *changes)["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > seconds


def test_a_server_with_tls_is_not_asked_in_plain_http():
    container = first_container("a3-1node", "--set=options.ssl_certfile=/tls/a.pem", "--mount=/tls")
    assert all("tcpSocket" in container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness"))


@pytest.mark.parametrize("format", [pytest.param("compose", marks=pytest.mark.slow), "kubernetes"])
def test_servers_get_each_further_path_once_and_the_entry_gets_nothing(format):
    paths = ["/data/chat.jinja", "/data//chat.jinja", "/usr/local/dcmi/"]
    text = render("a3-pd", f"--format={format}", *(f"--mount={path}" for path in paths))
    mounts = {x.name: x.mounts for x in containers(format, text)}
    assert mounts["router"] == mounts["nginx"] == {} and mounts["prefill"] == mounts["decode"]
    assert mounts["decode"]["/data/chat.jinja"] is False and "/etc/hccn.conf" in mounts["decode"]
    assert text.count("/data/") == text.count("/usr/local/dcmi") == 4


@pytest.mark.slow
@pytest.mark.parametrize("node", [0, 5])
def test_a_node_s_profile_and_its_own_file_start_the_same(node):
    whole = render("a3-xpyd", "--format=compose")
    services = compose_config(whole, f"--profile=node{node}")["services"]
    assert all(service.pop("profiles") for service in services.values())
    assert services == compose_config(render("a3-xpyd", "--format=compose", f"--node={node}"))["services"]
    order = {
        name: {x: y["condition"] for x, y in each.get("depends_on", {}).items()}
        for name, each in services.items()
    }
    assert (
        order
        == {
            0: {
                "store": {},
                "prefill-node0": {"store": "service_healthy"},
                "router": {"prefill-node0": "service_started"},
                "nginx": {"router": "service_started"},
            },
            5: {"decode-node5": {}},
        }[node]
    )
    assert [name for name, x in services.items() if x.get("privileged") or x.get("devices")] == [
        name for name in services if "node" in name
    ]


def test_the_shell_is_the_default():
    assert render("a3-pd") == render("a3-pd", "--format=shell")


UNEVEN = ["model.layers=8", "roles.prefill.tp=8", "roles.prefill.dp=7", "roles.decode.tp=8"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--image=k3"], "--image: it needs --format compose or kubernetes"),
        (["--format=compose", "--json"], "--json: it needs --format shell"),
        (["--format=kubernetes", "--node=0"], "--node: it needs --format shell or compose"),
        (["--format=compose", "--npu-resource=a/b"], "--npu-resource: it needs --format kubernetes"),
        (["--format=compose", "--node=2"], "--node: the nodes are 0 to 1"),
        *(
            (["--format=kubernetes", f"--name={x}"], "--name: ")
            for x in ("", "K3", "3k", "k-", "k" * 31, "k\n")
        ),
        *((["--format=compose", f"--image={x}"], "--image: ") for x in ("", "a b", "$IMAGE")),
        (["--format=kubernetes", "--npu-resource=npu"], "--npu-resource: "),
        *(
            (["--format=compose", f"--mount={x}"], "--mount: ")
            for x in ("", "/", "data", "~/a", "/a/../b", "/a\nb")
        ),
        (["--format=kubernetes", "--set=model.path=moonshotai/Kimi-K3"], "model.path: "),
        (["--format=compose", '--set=options.served_model_name="a\\0"'], "NUL"),
        (["--format=compose", "--set=chip=host", "--set=model.layers=4"], "chip: "),
        (["--format=kubernetes", *(f"--set={x}" for x in UNEVEN)], "choose a dp that fills whole nodes"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_printed(arguments, cause, capsys):
    assert main(["recipe", "render", "a3-pd", *arguments]) == 1
    output = capsys.readouterr()
    assert cause in output.err and not output.out
