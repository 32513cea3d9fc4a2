"""What the template `base` offers. The lab's is Debian and the appliance's is made by Nix, and both must pass."""

import pytest
from host import IMAGES, attempt, brood, get

pytestmark = pytest.mark.differs_on_nixos

TOOLS = """
    bash sh env ls cat sed grep find xargs awk perl diff cmp patch which less file jq
    tar gzip bzip2 xz zip unzip curl wget ssh ip ss ps top free pgrep kill hostname getent
    mount flock setsid unshare lsblk su sudo
    python python3 pip pip3 node npm npx git cc gcc g++ ld make
"""
# pip's own, since this sandbox reaches no other.
INDEX = "--disable-pip-version-check --index-url file:///tmp/ordinary/index"
GREETING = "hello from C++"


def as_user(sandbox, script):
    """The lines that a script prints. It runs in the home of `user`, and must succeed."""
    result = attempt("exec", "-u", "user", "-w", "/home/user", sandbox, "--", "bash", "-ec", script)
    assert result.returncode == 0, (result.stdout, result.stderr)
    return result.stdout.decode().splitlines()


def test_it_has_the_usual_tools_and_a_user_with_sudo(sandbox):
    assert get("/v1/templates/base")["memory_mib"] == 1024
    missing = f"for tool in {' '.join(TOOLS.split())}; do type -P $tool >/dev/null || echo $tool; done"
    assert as_user(sandbox, missing) == []
    assert as_user(sandbox, "id -un; sudo -n id -un; sudo -n touch /etc/mine") == ["user", "root"]

    script = """
        printf '#!/usr/bin/env node\\nconsole.log(6 * 7)\\n' >answer.js
        chmod +x answer.js
        ./answer.js | awk '{ print $1 + 1 }' | perl -pe 's/3/4/'
        git init -q .
        git add answer.js
        git -c user.name=Ann -c user.email=ann@example.test commit -qm first
        git log --format=%s
        npm --version
    """
    answer, subject, npm_version = as_user(sandbox, script)
    assert (answer, subject) == ("44", "first")
    assert int(npm_version.split(".")[0]) >= 9


def test_it_compiles_c_and_cpp(sandbox):
    script = """
        echo 'int answer(void) { return 42; }' >answer.c
        echo '#include <cstdio>
            extern "C" int answer();
            int main() { std::printf("%d\\n", *new int(answer())); }' >main.cc
        printf 'main: main.cc answer.o\\n' >Makefile
        make --silent
        ./main
    """
    assert as_user(sandbox, script) == ["42"]


def test_programs_and_wheels_that_were_built_elsewhere_run(sandbox):
    # One that led to its builder's libraries would prove nothing about the loader's search.
    assert b"/nix/store" not in (IMAGES / "ordinary/greet").read_bytes()
    brood("cp", IMAGES / "ordinary", f"{sandbox}:/tmp")
    assert as_user(sandbox, "/tmp/ordinary/greet") == [GREETING]

    show = "python -c 'import greeting; print(greeting.TEXT); print(greeting.__file__)'"
    text, _ = as_user(sandbox, f"pip install -q {INDEX} greeting; {show}")
    assert text == GREETING

    # sudo drops the variables, and a login shell may set others.
    text, _ = as_user(sandbox, f'sudo -n bash -lc "{show}" 2>&1')
    assert text == GREETING

    in_venv = f"python -m venv env; . env/bin/activate; pip install -q {INDEX} greeting; {show}"
    text, file = as_user(sandbox, in_venv)
    assert (text, file.startswith("/home/user/env/")) == (GREETING, True)
