import re

import pytest


@pytest.fixture
def name_of(script, tmp_path):
    def run(machine_id, *arguments):
        (tmp_path / "machine-id").write_text(machine_id + "\n")
        inside = f'mount --bind {tmp_path}/machine-id /etc/machine-id && "$@" && uname -n'
        namespaces = (
            "unshare",
            "--uts",
            "--mount",
            "--mount-proc",
            "--pid",
            "--fork",
            "sh",
            "-c",
            inside,
            "-",
        )
        result = script("modules/appliance/hostname.sh", *arguments, before=namespaces)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    return run


def test_each_machine_has_a_lasting_name_that_hides_its_id(name_of):
    machine_id = "0123456789abcdef" * 2
    name = name_of(machine_id)
    assert re.fullmatch("brood-[0-9a-f]{10}", name) and name[6:] not in machine_id
    assert name_of(machine_id) == name != name_of("f" * 32)


def test_a_given_name_wins(name_of):
    assert name_of("f" * 32, "rack-7") == "rack-7"
