"""Building templates from Dockerfiles. Each step that runs boots a VM, so there are few."""

import contextlib
import io
import json
import os
import re
import tarfile

import pytest
from host import IMAGES, api, attempt, background, brood, failure, get, pool, sh, until, worker_pids
from registry import MIRROR, Registry, read_image
from world import FAR, NEAR, World

SMALL = ("--build-memory", "128", "--build-disk", "64", "--memory", "64")

EVERYTHING = r"""# syntax=docker/dockerfile:1
# A comment.
arg BASE=toolbox
arg GREETING=hello

from $BASE as maker
arg GREETING
arg WHO=nobody
workdir /src
copy . .
shell ["/bin/env", "VIA=shell", "/bin/sh", "-c"]
run echo "$GREETING $WHO $VIA" >made \
    # A comment within the line.
    && echo made-$((6*7)) >&2

from $BASE as unused
run false

from ${BASE}
arg PASSING=yes
env PLACE=/srv/app \
    MOTTO="two words"
run <<EOF
echo ann:x:1000:1001::/home/ann:/bin/sh >>/etc/passwd
rm /bin/yes
echo "$PASSING" >/one
ln /one /twin
EOF
copy --from=maker /src /from/
copy <<EOF /etc/motto
$MOTTO
EOF
user ann
workdir $PLACE
run echo "$(id -u):$(id -g) $PWD" >who
entrypoint ["echo", "entry"]
cmd ["default"]
"""


@pytest.fixture(scope="module", autouse=True)
def _toolbox(tmp_path_factory):
    """The image `toolbox`, of BusyBox."""
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"), MIRROR)) as registry:
        registry.push("library/toolbox", "latest", read_image("tiny"))
        yield


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o644)


def lines(*each):
    return "".join(f"{line}\n" for line in each)


def as_on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


def command(folder, *options):
    return ("template", "build", "app", *SMALL, *options, folder)


class Build:
    """A build of the template `app`, which must succeed."""

    def __init__(self, folder, *options, **process):
        result = attempt(*command(folder, "--json", *options), **process)
        self.log = result.stderr.decode()
        assert result.returncode == 0, self.log
        built = json.loads(result.stdout)
        self.id = built["template"]["id"]
        steps = re.findall(r"^\[\d+/\d+\] (.*)$", self.log, re.MULTILINE)
        self.ran = [step.split()[0].upper() for step in steps if not step.endswith(" (cached)")]
        self.cached = len(steps) - len(self.ran)


def look(script):
    return brood("run", "--entrypoint", "", "app", "--", "sh", "-c", script)


def test_a_dockerfile_works_as_people_save_it(tmp_path):
    write(tmp_path, dict.fromkeys(("app.py", "secret.env", "logs/old.log", "logs/kept.log"), "content"))
    ignored = lines("*.env", "# A comment.", "logs", "!logs/kept.log", "Dockerfile", ".dockerignore")
    write(tmp_path, {"Dockerfile": as_on_windows(EVERYTHING), ".dockerignore": as_on_windows(ignored)})
    assert "\nmade-42\n" in Build(tmp_path, "--build-arg", "WHO", env={**os.environ, "WHO": "world"}).log

    assert brood("run", "app") == "entry default"
    box = brood("create", "app")
    assert sh(box, 'echo "$(whoami) $PWD $MOTTO ${PASSING-gone}"') == "ann /srv/app two words gone"
    written = sh(box, "cat /from/made /etc/motto /twin who")
    assert written == "hello world shell\ntwo words\nyes\n1000:1001 /srv/app"
    assert sh(box, "cd /from; find . -type f | sort").split() == ["./app.py", "./logs/kept.log", "./made"]
    assert sh(box, "[ -L /bin/yes ] || echo deleted; [ /one -ef /twin ] && stat -c %h /one") == "deleted\n2"

    early = Build(tmp_path, "--target", "maker", "--build-arg", "WHO=world")
    assert (early.ran, early.cached, look("cat made")) == ([], 3, "hello world shell")
    assert "removed step" in brood("gc")


def test_copy_follows_docker(tmp_path):
    names = ("tree/run", "tree/sub/new", "tree/.wh.kept", "other/inner", "one.txt", "two.txt", "three.md")
    write(tmp_path, {name: name for name in names})
    for name in names:
        os.chown(tmp_path / name, 1234, 1234)
    (tmp_path / "tree/run").chmod(0o6755)
    (tmp_path / "tree/link").symlink_to("/nowhere")
    # The context is the root for its links.
    (tmp_path / "absolute").symlink_to("/other")
    dockerfile = lines(
        "FROM toolbox AS first",
        "RUN echo ann:x:1000:1001::/:/bin/sh >>/etc/passwd && echo staff:x:50: >/etc/group \\",
        "    && umask 22 && mkdir -p /t/sub && echo old >/t/kept && echo old >/t/sub/old",
        "COPY tree absolute/inner /t/",
        "COPY one.txt /t/renamed",
        "COPY two.txt /t/sub",
        "COPY --chown=ann:staff --chmod=640 *.txt /t/wild/",
        "COPY --chown=ann:absent *.txt /t/last",
        "COPY absent* /t/nothing",
        "FROM toolbox",
        "COPY --from=first /t /t",
    )
    write(tmp_path, {"Dockerfile": dockerfile})
    Build(tmp_path)
    describe = 'for it in $(find . -type f | sort); do echo "$(stat -c "%n %a %u:%g" $it) $(cat $it)"; done'
    assert look(f"cd /t; {describe}; readlink link; echo noth*; stat -c %a wild").splitlines() == [
        "./.wh.kept 644 0:0 tree/.wh.kept",
        "./inner 644 0:0 other/inner",
        "./kept 644 0:0 old",
        "./last 644 1000:1001 two.txt",
        "./renamed 644 0:0 one.txt",
        "./run 6755 0:0 tree/run",
        "./sub/new 644 0:0 tree/sub/new",
        "./sub/old 644 0:0 old",
        "./sub/two.txt 644 0:0 two.txt",
        "./wild/one.txt 640 1000:50 one.txt",
        "./wild/two.txt 640 1000:50 two.txt",
        "/nowhere",
        "noth*",
        "640",
    ]


def test_add_unpacks_archives_and_copy_does_not(tmp_path):
    for compression in ("", "gz", "xz", "bz2"):
        with tarfile.open(tmp_path / f"a.tar.{compression}".rstrip("."), f"w:{compression}") as archive:
            entry = tarfile.TarInfo(f"from/{compression or 'plain'}")
            entry.size = 2
            archive.addfile(entry, io.BytesIO(b"ok"))
    # Python has no zstd, and the layer of this image is such an archive.
    manifest, blobs = read_image("tiny-zstd")
    layer = blobs[json.loads(manifest)["layers"][0]["digest"]]
    assert layer.startswith(b"\x28\xb5\x2f\xfd")
    dockerfile = lines("FROM toolbox", "ADD a.tar* note /added/", "COPY a.tar.gz /copied/")
    write(tmp_path, {"Dockerfile": dockerfile, "a.tar.zst": layer, "note": "no archive"})
    Build(tmp_path)
    found = look("cd /added; cmp bin/busybox /bin/busybox && echo * from/* /copied/* && cat from/* note")
    assert found.splitlines() == [
        "bin etc from note tmp from/bz2 from/gz from/plain from/xz /copied/a.tar.gz",
        "okokokokno archive",
    ]


def test_a_failing_step_is_named_and_the_old_template_serves_on(tmp_path):
    old = Build(tmp_path, "-f", "-", input=lines("FROM toolbox", "ENV VERSION=old").encode())
    dockerfile = lines("FROM toolbox", "ENV VERSION=new", "", "RUN printf last-$((6*7)); exit $((20+3))")
    write(tmp_path, {"Dockerfile": dockerfile})
    *_, output, message = failure(*command(tmp_path)).splitlines()
    assert output == "last-42" and "line 4" in message and re.search(r"\b23\b", message), message

    wanted = {"name": "app", "dockerfile": {"text": dockerfile, "memory_mib": 128, "disk_mib": 64}}
    status, error = api("POST", "/v1/templates", wanted)
    assert (status // 100, error["code"]) == (4, "step_failed") and "line 4" in error["message"], error
    assert (get("/v1/templates/app")["id"], look("echo $VERSION")) == (old.id, "old")


def builders():
    waiting = pool()["members"] + get("/v1/host")["blank_workers"]
    return worker_pids() - {it["worker_pid"] for it in waiting}


def test_output_arrives_while_a_step_runs_and_the_build_ends_with_its_client(tmp_path):
    write(tmp_path, {"Dockerfile": lines("FROM toolbox", "RUN echo begun; sleep 600")})
    with background(*command(tmp_path)) as client:
        try:
            assert b"begun\n" in client.stderr
            assert builders()
        finally:
            client.kill()
    until(lambda: not builders())
    assert [it["name"] for it in get("/v1/templates")] == ["base"]


def test_a_mistake_is_named_with_its_line_and_needs_no_daemon(tmp_path):
    for content, causes in (
        (lines("FROM toolbox", "# Later.", "ONBUILD RUN true"), ("line 3", "ONBUILD")),
        (lines("", f"FROM oci:{IMAGES}/tiny"), ("line 2", "not the name of an image")),
        ("FROM toolbox".encode("utf-16"), ("other.Dockerfile", "UTF-16")),
        (b"FROM toolbox\n# caf\xe9\n", ("line 2", "UTF-8")),
    ):
        write(tmp_path, {"other.Dockerfile": content})
        error = failure(*command(".", "-f", "other.Dockerfile", "--socket", "absent.sock"), cwd=tmp_path)
        assert all(cause in error for cause in causes), error


def test_a_source_that_is_missing_ignored_or_outside_the_context_is_an_error(tmp_path):
    context, file = tmp_path / "context", tmp_path / "app.Dockerfile"
    write(tmp_path, {"secret": "outside", "context/ignored": "", "context/.dockerignore": "other"})
    write(tmp_path, {"app.Dockerfile.dockerignore": "ignored"})
    (context / "up").symlink_to("..")
    (context / "host").symlink_to(tmp_path)
    (context / "settings").symlink_to("/etc")
    for source in ("absent", "ignored", "../secret", "up/secret", "host/secret", "settings/passwd"):
        file.write_text(lines("FROM toolbox", "", f"COPY {source} /copied"))
        message = failure(*command(context, "--file", file)).splitlines()[-1]
        assert "line 3" in message and os.path.basename(source) in message, message


def test_a_steps_changes_to_the_agents_files_end_with_the_step(tmp_path):
    change = "RUN echo 192.0.2.1 db >>/etc/hosts; : >/etc/resolv.conf"
    check = "RUN grep localhost /etc/hosts && grep nameserver /etc/resolv.conf && ! grep 192.0.2.1 /etc/hosts"
    write(tmp_path, {"Dockerfile": lines("FROM toolbox", change, check)})
    assert Build(tmp_path).ran.count("RUN") == 2


def test_one_static_program_on_scratch_runs(tmp_path):
    dockerfile = lines("FROM scratch", "COPY --chmod=755 hi /", "USER 7:8", 'RUN ["/hi"]', 'CMD ["/hi"]')
    write(tmp_path, {"Dockerfile": dockerfile, "hi": (IMAGES / "hello").read_bytes()})
    assert "\nhello from 7:8\n" in Build(tmp_path).log
    assert brood("run", "app") == "hello from 7:8"


def test_run_reaches_only_what_the_build_and_its_line_allow(tmp_path):
    def reached(runs, *options):
        # Each server answers with its own address.
        probe = f"for it in {NEAR} {FAR}; do wget -q -O - http://$it/ 2>/dev/null; done; true"
        dockerfile = lines("FROM toolbox", *(f"{run} {probe}" for run in runs))
        write(tmp_path, {"context/Dockerfile": dockerfile})
        log = Build(tmp_path / "context", "--no-cache", *options).log
        return [output.split() for output in re.split(r"^\[\d+/\d+\] .*$", log, flags=re.MULTILINE)[1:]]

    with World(tmp_path) as world:
        world.start()
        assert reached(["RUN --network=none", "RUN"]) == [[], [NEAR, FAR]]
        assert reached(["RUN"], "--build-allow", FAR) == [[FAR]]
        assert reached(["RUN"], "--build-no-network") == [[]]
