"""`Template.build`, through E2B's Python SDK. Each step boots a VM, so there are few."""

import e2b
import pytest
from e2b import Sandbox, Template, wait_for_port
from lab import ADMIN_KEY, PATIENCE, fetch

SMALL = {"cpu_count": 1, "memory_mb": 128}
# The SDKs start every command with bash, which BusyBox lacks.
BASH = """printf '#!/bin/sh\\nexec /bin/sh "$@"\\n' >/bin/bash; chmod +x /bin/bash"""


def test_a_template_is_built_from_steps_and_files_and_starts_with_its_server_up(tmp_path):
    (tmp_path / "site/deep").mkdir(parents=True)
    (tmp_path / "site/index.html").write_text("welcome")
    (tmp_path / "site/deep/a.html").write_text("a")
    (tmp_path / "site/deep/left-out.txt").write_text("")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool")
    template = (
        Template(file_context_path=tmp_path)
        .from_image("tiny")
        .run_cmd(BASH, user="root")
        .copy("tool", "bin/", mode=0o755)
        .set_envs({"GREETING": "it's $PATH"})
        .set_workdir("/srv")
        .copy("site/**/*.html", ".")
        .run_cmd('echo "$(id -un) in $PWD"; cat /proc/sys/kernel/random/uuid >stamp')
        .set_start_cmd("httpd -f -p 8000", wait_for_port(8000))
    )

    def build():
        said = []
        built = Template.build(template, "site", **SMALL, on_build_logs=lambda it: said.append(it.message))
        return Sandbox.create(built.template_id, request_timeout=PATIENCE), said

    assert not Template.exists("site")
    sandbox, said = build()
    assert "user in /srv" in said and Template.exists("site")
    assert fetch(f"https://{sandbox.get_host(8000)}") == (200, b"welcome")
    found = sandbox.commands.run(
        "~/bin/tool; echo $GREETING; find . -type f -user user | sort"
    ).stdout.splitlines()
    assert found[1].startswith("it's /") and found[2:] == ["./deep/a.html", "./index.html", "./stamp"]
    assert (found[0], sandbox.get_info().memory_mb) == ("tool", 128)

    again, said = build()
    assert again.files.read("/srv/stamp") == sandbox.files.read("/srv/stamp")
    assert "user in /srv" not in said

    Template.build(Template().from_template("site").run_cmd("echo more >>index.html"), "more", **SMALL)
    assert fetch(f"https://{Sandbox.create('more').get_host(8000)}") == (200, b"welcomemore\n")
    assert [Template.delete("site") for _ in range(2)] == [True, False]


@pytest.mark.old_too
@pytest.mark.parametrize("way", ["address"], indirect=True)
def test_a_failed_build_names_its_step(tmp_path):
    (tmp_path / "note").write_text("oh no")
    template = Template(file_context_path=tmp_path).from_image("tiny").copy("note", "note")
    with pytest.raises(e2b.BuildException, match=r"step 2: RUN cat note; exit 7.*status 7.*oh no"):
        Template.build(template.run_cmd("cat note; exit 7"), "broken", **SMALL)
    assert not Template.exists("broken")


def test_a_build_logs_in_to_a_registry_and_refuses_what_it_cannot_do():
    def build(template, name="other", **options):
        Template.build(template, name, **SMALL, **options)

    private = "127.0.0.1:5001/library/tiny"
    with pytest.raises(e2b.BuildException, match="the base: cannot pull"):
        build(Template().from_image(private, username="ann", password="wrong"), api_key=ADMIN_KEY)
    build(Template().from_image(private, username="ann", password="sesame"), api_key=ADMIN_KEY)
    with pytest.raises(e2b.BuildException, match="not a tag name"):
        build(Template().from_image("tiny"), "other:v/1")
    with pytest.raises(e2b.BuildException, match='does not support logging in to "aws"'):
        build(Template().from_aws_registry("tiny", "id", "secret", "region"))
    with pytest.raises(e2b.BuildException, match="not a template name"):
        build(Template().from_image("tiny"), "Other")
