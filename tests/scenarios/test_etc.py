"""The files that the agent provides in /etc, across boots from one disk and in copies of a sandbox."""

from host import brood, inspect, sh

FILES = "/etc/hostname /etc/hosts /etc/resolv.conf"
EDIT = "sed -i '$a 192.0.2.1 db' /etc/hosts; echo search mine.test >>/etc/resolv.conf"
FILL = "{ cat /dev/zero >/big; i=0; while echo x >/small$i; do i=$((i + 1)); done; } 2>/dev/null; :"


def boot_again(sandbox):
    brood("pause", sandbox)
    brood("resume", "--boot", sandbox)


def test_edits_outlast_a_boot_even_when_the_disk_is_full(tiny):
    brood("template", "build", "small", "--image", tiny["image"], "--memory", 64, "--disk", 16)
    sandbox = brood("create", "small")
    edited = sh(sandbox, f"{EDIT}; cat {FILES}")
    assert "192.0.2.1 db" in edited and "search mine.test" in edited
    sh(sandbox, FILL)
    boot_again(sandbox)
    assert sh(sandbox, f"cat {FILES}") == edited

    # Neither a pipe nor a file that there is no room for stops a boot.
    sh(sandbox, f"rm /big {FILES}; mkfifo /etc/hostname; {FILL}")
    boot_again(sandbox)
    assert sh(sandbox, "test -p /etc/hostname && rm /big && echo room >/file && cat /file") == "room"


def test_a_saved_template_that_boots_keeps_the_edits_under_each_sandboxs_own_id(tiny):
    parent = brood("create", "tiny")
    edited = sh(parent, f"{EDIT}; cat {FILES}")
    brood("save", parent, "saved")
    child = brood("create", "saved", "--source", "cold")
    assert inspect(child)["source"] == "cold"
    assert sh(child, f"cat {FILES}") == edited.replace(parent, child)


def test_each_copy_of_a_sandbox_has_the_edits_under_its_own_id(tiny):
    parent = brood("create", "tiny")
    sh(parent, f"{EDIT}; sed -i s/none/none/ /etc/hostname")
    child = brood("fork", parent)
    hosts = sh(child, "echo 192.0.2.2 appended >>/etc/hosts; cat /etc/hosts")
    brood("file", "write", child, "/etc/hosts", input=f"192.0.2.3 written\n{hosts}\n".encode())
    brood("pause", child)
    brood("resume", child)
    edited = sh(child, f"mv /etc/hosts /etc/hosts~; cp /etc/hosts~ /etc/hosts; cat {FILES}")
    assert edited.count(child) == 2 and parent not in edited
    assert {"db", "appended", "written"} <= set(edited.split())

    brood("save", child, "saved")
    grandchild = brood("create", "saved")
    assert sh(grandchild, f"cat {FILES}") == edited.replace(child, grandchild)
