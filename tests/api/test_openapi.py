"""Every operation of the OpenAPI file, under requests that schemathesis makes from it. Runs beside the lab."""

import collections
import copy
import http.client
import itertools
import json
import re
from pathlib import Path

import pytest
import requests
import schemathesis
from schemathesis.core import NotSet
from schemathesis.specs.openapi import checks
from world import CHECKPOINT, FOLDER, PATIENCE, URL, World


def without_signed_format(schema):
    """OpenAPI's formats are signed, so the upper half of an unsigned field's range would count as invalid."""
    if schema.get("minimum") == 0 and schema.get("format") in ("int32", "int64"):
        schema.setdefault("maximum", 2 ** int(schema.pop("format")[3:]) - 1)
    return schema


DESCRIPTION = json.loads(
    (Path(__file__).parents[2] / "pkgs/brood/openapi.json").read_text(), object_hook=without_signed_format
)
OPERATIONS = {
    f"{method.upper()} {path}": operation
    for path, methods in DESCRIPTION["paths"].items()
    for method, operation in methods.items()
}
SANDBOX = "/v1/sandboxes/{id}"
DRAIN = "POST /v1/host/drain"

# These never end, or take long whatever is sent.
NOT_GENERATED = [
    "GET /v1/events",
    "GET /v1/host/backup",
    f"GET {SANDBOX}/files/watch",
    "POST /v1/host/checks",
]
# Generated names reach nothing of value here. The other operations get a key with small quotas.
FOR_ADMIN = (
    "/v1/disk",
    "/v1/gc",
    "/v1/host",
    "/v1/imports",
    "/v1/keys",
    "/v1/metrics",
    "/v1/pools",
    "/v1/unclaimed",
)
# How often a valid request is carried out on real things. A whole VM's memory takes seconds to write.
SUCCESSES = collections.defaultdict(
    lambda: 5,
    {f"POST {SANDBOX}/{it}": 1 for it in ("fork", "pause", "pause-disk", "save", "rollback", "undo")},
)
# The schema lets these be 0 and the daemon does not, which would hide whatever else is in the request.
IN_PLACE_OF_ZERO = {
    "columns": 80,
    "connections": 100,
    "console_kib": 64,
    "count": 1,
    "disk_iops": 10_000,
    "disk_mib_per_second": 100,
    "mbit_per_second": 100,
    "memory_mib": 256,
    "port": 80,
    "processes": 100,
    "rows": 24,
    "signal": 15,
    "size_mib": 16,
    "timeout_ms": 60_000,
    "ttl_ms": 60_000,
    "vcpus": 1,
}
# The only 5xx answers that a working host gives.
UNAVAILABLE = {(502, "port_closed"), (503, "not_ready")}

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")
schema = schemathesis.openapi.from_dict(
    DESCRIPTION,
    config=schemathesis.Config.from_dict(
        {
            "base-url": URL,
            "seed": 1,
            "suppress-health-check": ["all"],
            "generation": {
                "max-examples": 5,
                "database": "none",
                # The host's state moves on, so a smaller request would not fail in the same way.
                "no-shrink": True,
                "allow-extra-parameters": False,
                "with-security-parameters": False,
            },
            "phases": {"coverage": {"unexpected-methods": ["PATCH"]}},
        }
    ),
)
attempted = set()
successes = collections.Counter()
turns = itertools.count()


@pytest.fixture(scope="session")
def world():
    return World()


def json_schema(label):
    content = OPERATIONS[label].get("requestBody", {}).get("content", {})
    return content.get("application/json", {}).get("schema", {})


def error_of(response):
    """The status and the code, of an answer that has to be an error of ours."""
    body = json.loads(response.content)
    assert body.keys() == {"code", "message"} and body["message"], body
    assert body["code"] in DESCRIPTION["components"]["schemas"]["ErrorCode"]["enum"], body
    return response.status_code, body["code"]


def failures_name_their_cause(_context, response, _case):
    if response.status_code >= 400:
        status, code = error_of(response)
        assert (status, code) in UNAVAILABLE or (status < 500 and code != "internal"), "the host failed"
        assert status != 401, "the key was refused"


CHECKS = [
    failures_name_their_cause,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]


def real_name(world, path):
    match path.split("/")[2]:
        case "templates":
            return "base"
        case "volumes":
            return world.volume
        case "keys":
            return world.key
    # The pool of `base` is the only one, and an admin could make it huge.
    return "absent"


def name_real_things(case, world):
    """Changes only the parts that are valid, and keeps them so."""
    invalid = {place.value for place, part in case.meta.components.items() if part.mode.is_negative}
    if "path" not in invalid:
        real = {
            "id": lambda: world.sandbox,
            "name": lambda: real_name(world, case.path),
            "checkpoint": world.take_checkpoint,
            # The output of a command is followed to its end.
            "command": lambda: world.short_command
            if case.path.endswith("/output")
            else world.running_command,
        }
        case.path_parameters.update({name: real[name]() for name in real if name in case.path_parameters})
        if case.path.endswith("/rollback"):
            world.take_checkpoint()
        elif case.path.endswith("/undo"):
            case.path_parameters["id"] = world.undoable_sandbox
    if "header" not in invalid:
        # Generated keys repeat, and a used one is refused whatever else the request says.
        case.headers.pop("Idempotency-Key", None)
    if "/files" in case.path and isinstance(case.query.get("path"), str):
        # Within a small folder, since an archive of `/` would take minutes.
        paths = (world.file, FOLDER, f"{FOLDER}/{case.query['path']}")
        case.query["path"] = paths[next(turns) % len(paths)]
    if (
        case.operation.label == f"PUT {SANDBOX}/files/archive"
        and not invalid
        and not successes[case.operation.label]
    ):
        # Random bytes are never a tar, and this is one with no entries. As `bytes`, it would count as invalid.
        case.body = "\0" * 1024
    if isinstance(case.body, dict):
        replace_zeros(case.body)
        make_plausible(case.operation.label, case.body, world)
        if "body" not in invalid:
            make_quick(case.operation.label, case.body)


def replace_zeros(body):
    for field, value in body.items():
        if isinstance(value, dict):
            replace_zeros(value)
        elif type(value) is int and value == 0:
            body[field] = IN_PLACE_OF_ZERO.get(field, 0)


def make_plausible(label, body, world):
    """Few generated names are usable. A string only replaces a string, so a malformed body stays so."""
    names = {
        "POST /v1/code": {"template": "base"},
        "POST /v1/keys": {"name": f"made-{successes[label]}"},
        "POST /v1/run": {"template": "base"},
        "POST /v1/sandboxes": {"template": "base"},
        "POST /v1/volumes": {"name": "made"},
        f"POST {SANDBOX}/save": {"name": "saved"},
        f"POST {SANDBOX}/checkpoints": {"name": f"made-{successes[label]}"},
        f"POST {SANDBOX}/rollback": {"checkpoint": CHECKPOINT},
    }.get(label, {})
    if label == f"POST {SANDBOX}/files/move":
        names = {"from": world.file, "to": f"{FOLDER}/moved"}
    holder = body.get("sandbox") if label in ("POST /v1/run", "POST /v1/code") else body
    if isinstance(holder, dict):
        holder.update({field: name for field, name in names.items() if isinstance(holder.get(field), str)})
    if label in ("POST /v1/run", f"POST {SANDBOX}/exec", f"POST {SANDBOX}/commands"):
        command = body.get("command") if label == "POST /v1/run" else body
        if isinstance(command, dict) and command.get("argv", []) == []:
            command["argv"] = ["true"]
    if label == "POST /v1/volumes":
        # The default is over the quota.
        body.setdefault("size_mib", 16)


def make_quick(label, body):
    if label in ("POST /v1/sandboxes", "POST /v1/run", "POST /v1/code"):
        # Another size or rung means a cold boot, and a low limit makes a command crawl.
        for slow in ("vcpus", "memory_mib", "source", "limits"):
            body.get("sandbox", body).pop(slow, None)
    if label in ("POST /v1/run", f"POST {SANDBOX}/exec"):
        # A shell on a terminal would wait for ever.
        command = body.setdefault("command", {}) if label == "POST /v1/run" else body
        command["timeout_ms"] = 2000


def send(case, world):
    is_build = case.operation.label == "POST /v1/templates" and isinstance(case.body, dict)
    if is_build and case.body.get("pull", "missing") in ("missing", "always"):
        # A generated name could be that of any registry.
        case.body["pull"] = "never"
    if case.operation.label == DRAIN:
        # A drain would wait for it, and then pause it.
        world.remove_sandbox()
    is_for_admin = case.path.startswith(FOR_ADMIN) or case.path.endswith("/export")
    client = world.admin if is_for_admin else world.tenant
    response = case.call(headers=client.headers, timeout=PATIENCE)
    # schemathesis takes null, and no body at all, for invalid even where the body is optional.
    is_optional = {"type": "null"} in json_schema(case.operation.label).get("oneOf", [])
    is_allowed_null = is_optional and (case.body is None or isinstance(case.body, NotSet))
    try:
        excluded = [checks.negative_data_rejection] if is_allowed_null else []
        case.validate_response(response, checks=CHECKS, excluded_checks=excluded)
    finally:
        if response.status_code < 300:
            successes[case.operation.label] += 1
            if case.method != "GET":
                world.recover(case.path)


@schema.exclude(name=NOT_GENERATED).parametrize()
def test_generated_requests(case, world):
    is_valid, label = case.meta.generation.mode.is_positive, case.operation.label
    attempted.add(label)
    real = case.derive()
    real.body = copy.deepcopy(case.body) if isinstance(case.body, dict) else case.body
    real.freeze_metadata()
    if is_valid:
        send(case, world)
    # An invalid request for something that is missing would be refused whether it was checked or not.
    if not is_valid or successes[label] < SUCCESSES[label]:
        name_real_things(real, world)
        send(real, world)


def test_the_generated_requests_were_not_all_refused():
    # These would need an image, a pool, a template or a paused sandbox to spare, a lost database, an upgrade of the
    # connection, or a code interpreter, which the stage `clients` has.
    out_of_reach = {
        "POST /v1/code",
        f"POST {SANDBOX}/code",
        "POST /v1/imports",
        "POST /v1/host/restore",
        "POST /v1/unclaimed/{name}/recover",
        "DELETE /v1/unclaimed/{name}",
        f"GET {SANDBOX}/export",
        "POST /v1/templates",
        "PUT /v1/pools/{name}",
        "DELETE /v1/templates/{name}",
        f"GET {SANDBOX}/ports/{{port}}",
    }
    assert attempted, "this judges test_generated_requests, which has to run first"
    assert {label for label in attempted if not successes[label]} - out_of_reach == set()


def request(label, world, headers, **options):
    method, path = label.split(" ")
    path = re.sub("{.*?}", "1", path.replace("{id}", world.sandbox).replace("{name}", "base"))
    return requests.request(method, URL + path, headers=headers, timeout=PATIENCE, **options)


@pytest.fixture(scope="session")
def revoked(world):
    secret = world.admin("POST", "/v1/keys", json={"name": "revoked", "admin": True})["secret"]
    world.admin("DELETE", "/v1/keys/revoked")
    return secret


@pytest.mark.parametrize("label", OPERATIONS)
def test_a_missing_wrong_or_revoked_key_is_refused(label, world, revoked):
    wrong = "e2b_" + "0" * (len(revoked) - 4)
    for headers in ({}, {"Authorization": f"Bearer {wrong}"}, {"X-API-Key": wrong}, {"X-API-Key": revoked}):
        # A stream that was wrongly let in would never end.
        with request(label, world, headers, stream=True) as response:
            assert response.status_code == 401, headers
            assert error_of(response) == (401, "unauthorized")


@pytest.mark.parametrize("label", [label for label in OPERATIONS if json_schema(label)])
def test_a_body_that_is_cut_short_or_too_large_is_refused(label, world):
    def answer(body):
        return error_of(request(label, world, world.admin.headers, data=body))

    assert answer(b'{"name": ') == (400, "bad_request")
    assert answer(b" " * (1 << 20) + b"{}") == (413, "too_large")


def test_a_refusal_before_the_body_keeps_the_connection_or_says_that_it_closes(world):
    connection = http.client.HTTPConnection(URL.removeprefix("http://"), timeout=PATIENCE)
    path = f"/v1/sandboxes/{world.sandbox}/commands/no-number/signal"
    connection.request("POST", path, headers={**world.tenant.headers, "Content-Length": "2"})
    refusal = connection.getresponse()
    assert (refusal.status, json.load(refusal)["code"]) == (400, "bad_request")
    # Otherwise a client with a pool of connections loses its next request.
    if not refusal.will_close:
        connection.send(b"{}")
        connection.request("GET", "/v1/sandboxes", headers=world.tenant.headers)
        assert connection.getresponse().status == 200
