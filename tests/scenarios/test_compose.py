"""`brood compose`, with images from a real registry."""

import contextlib
import json
import os
import signal
import urllib.request

import pytest
from host import PATIENCE, attempt, background, brood, build, events, failure, get, inspect, remote, sh, until
from registry import MIRROR, Registry, read_image
from test_dockerfiles import as_on_windows, write

PORT = 18090

SHOP = """# A web service that counts its visits.
services:
  web:
    build:
      context: web
      args: [RELEASE=7]
    ports:
      - "127.0.0.1:${PORT:?say which port}:8000"
    env_file: web.env
    environment:
      STORE: cache
    healthcheck:
      test: wget -qO- http://127.0.0.1:8000/health
      timeout: 2m
      retries: 10
    depends_on:
      cache:
        condition: service_healthy
    mem_limit: 256m
  cache:
    image: redis
    command: redis-server --protected-mode no --appendonly yes
    volumes:
      - data:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      retries: 10
    stop_grace_period: 2m
    mem_limit: 128m
volumes:
  data:
"""
DOCKERFILE = """from python:3
arg RELEASE
env RELEASE=$RELEASE
workdir /app
copy app.py .
# Fail early.
run python -m compileall \\
    -q app.py
user nobody
cmd ["python", "app.py"]
"""
APP = """import os, socketserver, redis

store = redis.Redis(os.environ["STORE"])

class Visit(socketserver.StreamRequestHandler):
    def handle(self):
        path = self.rfile.readline().split()[1]
        while self.rfile.readline().strip():
            pass
        count = store.incrby("visits", int(path == b"/"))
        answer = f"{os.environ['GREETING']} {count} of release {os.environ['RELEASE']}"
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{answer}".encode())

socketserver.TCPServer(("", 8000), Visit).serve_forever()
"""
# It answers with $WORD, and ends at a SIGTERM.
SERVE = """sh -c 'echo $$WORD >/tmp/index.html; httpd -h /tmp; echo serving; trap "echo bye; exit" TERM; sleep 900 & wait'"""
DATABASE = {"command": "sleep 900", "volumes": ["/data"], "stop_grace_period": "1s"}


@pytest.fixture(scope="module", autouse=True)
def _images(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"), MIRROR)) as registry:
        for name, tag, layout in (
            ("python", "3", "python"),
            ("redis", "latest", "redis"),
            ("small", "latest", "tiny"),
        ):
            registry.push(f"library/{name}", tag, read_image(layout))
        yield


class Project:
    def __init__(self, folder, files):
        self.folder = folder
        write(folder, files)

    def __call__(self, *arguments):
        return brood("compose", *arguments, cwd=self.folder)

    def change(self, *arguments):
        """What a command that must succeed says about its progress."""
        result = attempt("compose", *arguments, cwd=self.folder)
        assert result.returncode == 0, result.stderr.decode()
        return result.stderr.decode()

    def services(self):
        return {it["service"]: it for it in json.loads(self("ps", "--json"))}


def small(**services):
    """A Compose file in JSON, which is YAML too."""
    services = {name: {"image": "small", "mem_limit": "64m", **keys} for name, keys in services.items()}
    return {"compose.yaml": json.dumps({"services": services})}


def visit():
    with urllib.request.urlopen(f"http://127.0.0.1:{PORT}/", timeout=PATIENCE) as response:
        return response.read().decode()


def test_a_python_service_with_redis_answers_on_its_published_port(tmp_path):
    files = {
        "docker-compose.yml": SHOP,
        ".env": f"PORT={PORT} # Of the host.\n",
        "web.env": '# A comment.\nexport GREETING="visit number"\nSTORE=overridden\n',
        "web/Dockerfile": DOCKERFILE,
        "web/app.py": APP,
    }
    shop = Project(tmp_path / "My Shop", {name: as_on_windows(text) for name, text in files.items()})
    said = shop.change("up", "--wait")
    assert said.index("cache is healthy") < said.index("web has started") < said.index("web is healthy")
    assert [visit(), visit()] == ["visit number 1 of release 7", "visit number 2 of release 7"]

    before = shop.services()
    assert [(it["state"], it["health"]) for it in before.values()] == [("running", "healthy")] * 2
    assert f"127.0.0.1:{PORT}->8000" in shop("ps", "web")
    assert shop("exec", "cache", "redis-cli", "get", "visits") == "2"
    assert shop("exec", "web", "sh", "-c", "echo $(whoami) $PWD") == "nobody /app"
    assert "Ready to accept connections" in shop("logs", "cache")

    # The count is on the volume.
    said = shop.change("down")
    assert said.index("web is removed") < said.index("cache is removed")
    assert (get("/v1/sandboxes"), [it["name"] for it in get("/v1/volumes")]) == ([], ["myshop_data"])
    assert shop.change("up", "--wait").count("(cached)") == 3
    assert visit() == "visit number 3 of release 7"
    shop.change("down", "--volumes")
    assert get("/v1/sandboxes") == get("/v1/volumes") == []


def test_projects_keep_apart_and_only_what_changed_is_replaced(tmp_path):
    def files(word):
        return small(
            server={"command": SERVE, "environment": {"WORD": word}}, client={"command": "sh", "tty": True}
        )

    def heard(project):
        return until(lambda: project("exec", "client", "sh", "-c", "wget -qO- http://server/ 2>/dev/null; :"))

    one, two = (Project(tmp_path / word, files(word)) for word in ("one", "two"))
    one.change("up", "-d")
    two.change("up", "-d")
    assert (heard(one), heard(two)) == ("one", "two")
    assert one("logs", "server") == "server | serving"

    before = one.services()
    write(one.folder, files("changed"))
    assert "client is up to date" in one.change("up", "-d")
    replaced = [name for name, it in one.services().items() if it["sandbox"] != before[name]["sandbox"]]
    assert (replaced, heard(one)) == (["server"], "changed")

    # It takes no file to find a project by its name.
    (one.folder / "compose.yaml").unlink()
    one.change("-p", "one", "down")
    assert {it["metadata"]["compose.project"] for it in get("/v1/sandboxes")} == {"two"}


def test_a_service_does_not_start_unless_what_it_depends_on_works(tmp_path):
    check = {"test": "echo no tables; exit 9", "interval": "100ms", "retries": 2}
    for condition, keys, causes in (
        (
            "service_completed_successfully",
            {"command": "sh -c 'echo no room; exit 3'"},
            ["exited with 3", "db | no room"],
        ),
        ("service_healthy", {"command": "sleep 900", "healthcheck": check}, ["unhealthy", "9: no tables"]),
        ("service_started", {"command": "absent"}, ["exited with 127"]),
    ):
        project = Project(tmp_path, small(db=keys, web={"depends_on": {"db": {"condition": condition}}}))
        error = failure("compose", "up", "-d", cwd=tmp_path)
        assert all(cause in error for cause in ["the service db failed", *causes]), error
        assert list(project.services()) == ["db"]


def test_in_the_foreground_it_follows_the_output_and_stops_at_an_interrupt(tmp_path):
    write(tmp_path, small(server={"command": SERVE, "environment": ["WORD=x"]}))
    with background("compose", "up", cwd=tmp_path) as client:
        try:
            assert client.stdout.readline() == b"server | serving\n"
            client.send_signal(signal.SIGINT)
            assert client.wait(PATIENCE) == 130
        finally:
            client.kill()
    assert get("/v1/sandboxes") == []


def test_unnamed_volumes_keep_their_files_until_they_are_removed(tmp_path):
    count = "echo >>/own/rows; echo >>/image/rows; echo $$(wc -l </own/rows) $$(wc -l </image/rows)"

    def files(ending):
        build = {"dockerfile_inline": "FROM small\nVOLUME /image /sys/fs/cgroup"}
        command = ["sh", "-c", f"{count}; {ending}"]
        return small(db={"build": build, "volumes": ["/own"], "command": command, "stop_grace_period": "1s"})

    project = Project(tmp_path, files("exit"))
    for options, expected in (([], "1 1"), ([], "2 2"), (["--renew-anon-volumes"], "1 1")):
        assert attempt("compose", "up", *options, cwd=tmp_path).stdout.decode() == f"db | {expected}\n"

    write(tmp_path, files("sleep 900"))
    with background("compose", "up", cwd=tmp_path) as client:
        try:
            assert client.stdout.readline() == b"db | 2 2\n"
            client.send_signal(signal.SIGINT)
            assert client.wait(PATIENCE) == 130
        finally:
            client.kill()
    write(tmp_path, files("exit"))
    assert attempt("compose", "up", cwd=tmp_path).stdout == b"db | 3 3\n"

    project.change("down")
    project.change("-p", "another", "down", "--volumes")
    assert len(get("/v1/volumes")) == 2
    project.change("down", "--volumes")
    assert get("/v1/volumes") == []


def start_as_the_release_did(project):
    """Returns the sandbox of the project's one service."""
    project.change("up", "-d")
    (model,) = get("/v1/sandboxes")
    project.change("down", "--volumes")
    # That release wrote the same metadata but for this entry, and mounted nothing.
    del model["metadata"]["compose.unnamed"]
    metadata = [f"--metadata={name}={value}" for name, value in model["metadata"].items()]
    return brood("run", "-d", *metadata, model["template"], "--", "sleep", "900")


def template_names(**key):
    return {it["name"] for it in json.loads(brood("template", "ls", "--json", **key))}


@pytest.mark.parametrize("caller", ["admin", "tenant"])
def test_files_that_an_earlier_release_left_on_a_services_disk_move_into_its_volume(
    caller, tmp_path, monkeypatch
):
    stranger = remote(brood("key", "create", "stranger"))
    if caller == "tenant":
        for name, value in remote(brood("key", "create", "ann"))["env"].items():
            monkeypatch.setenv(name, value)
    project = Project(tmp_path, small(db=DATABASE))
    old = start_as_the_release_did(project)
    sh(old, "mkdir -m 700 /data; cd /data; echo row >rows; ln -s rows link; chown -h 70:71 . rows link")
    look = "stat -c '%n %a %u:%g' /data /data/*; ls -A /data; cat /data/link"
    before = sh(old, look)
    assert "db is up to date" in project.change("up", "-d")

    own, shared = template_names(), template_names(**stranger)
    with events() as next_event:
        project.change("up", "-d", "--force-recreate")
        passage = next_event(kind="sandbox_created")["template"]
    (new,) = get("/v1/sandboxes")
    assert [mount["path"] for mount in new["volumes"]] == ["/data"]
    assert sh(new["id"], look) == before
    assert template_names() == own

    # The template that the files passed through is gone, so another of its name shows who could have seen it.
    build(passage, "small", "--memory", 64)
    assert template_names() == own | {passage}
    assert template_names(**stranger) == shared


def test_an_earlier_releases_service_stays_while_the_paths_of_its_volumes_are_unknown(tmp_path):
    project = Project(tmp_path, small(db=DATABASE))
    old = start_as_the_release_did(project)
    name = inspect(old)["metadata"]["compose.project"]
    other = Project(tmp_path / "other", small(db={}))
    renamed = Project(tmp_path / "renamed", small(store=DATABASE))
    for folder, *command in (
        ("/", "down"),
        (other.folder, "down"),
        (renamed.folder, "up", "-d", "-V", "--remove-orphans"),
    ):
        assert "no Compose file that loads has it" in failure("compose", "-p", name, *command, cwd=folder)
    brood("template", "rm", inspect(old)["template"])
    assert "its template is gone" in failure("compose", "down", cwd=tmp_path)
    assert project.services()["db"]["state"] == "running"
    project.change("down", "--volumes")
    assert get("/v1/sandboxes") == []


def test_a_service_that_crashes_after_a_pause_starts_afresh_on_its_volume(tmp_path):
    project = Project(tmp_path, small(db=DATABASE))
    project.change("up", "-d")
    (old,) = brood("ls", "-q").split()
    brood("pause", old)
    project.change("up", "-d")
    sh(old, "echo row >/data/rows; sync")
    os.kill(inspect(old)["worker_pid"], signal.SIGKILL)
    until(lambda: inspect(old)["interrupted"])

    project.change("up", "-d")
    (new,) = brood("ls", "-q").split()
    assert new != old
    assert sh(new, "cat /data/rows") == "row"


def test_every_key_that_is_not_supported_is_named_and_nothing_starts(tmp_path):
    write(tmp_path, small(web={"read_only": True, "volumes": ["./src:/src"]}, db={"secrets": ["x"]}))
    error = failure("compose", "up", "-d", cwd=tmp_path)
    for place in (
        "web.read_only: not supported",
        "db.secrets: not supported",
        "web.volumes[0]: bind mounts",
    ):
        assert f"services.{place}" in error
    assert (get("/v1/sandboxes"), len(get("/v1/templates"))) == ([], 1)
