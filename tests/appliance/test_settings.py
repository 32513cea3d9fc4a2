import codecs
import random
import re
from pathlib import Path

import pytest
from brood_appliance import apply, places
from brood_appliance.settings import secrets, sources
from brood_appliance.settings.values import RULES

REPOSITORY = Path(__file__).parents[2]
TEMPLATE = (REPOSITORY / "pkgs/brood-appliance/brood-settings.txt").read_text()
HASH = "ab" * 32
PROXY = "http://me:hunter2@proxy.test:3128"

each_way_of_saving = pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        (b"", "utf-8", "\n"),
        (b"", "utf-8", "\r"),
        (b"", "cp1252", "\r\n"),
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\r\n"),
    ],
)


def test_the_shipped_file_sets_nothing_and_stays_as_it_is(host):
    assert host.boot(TEMPLATE) == []
    assert (host.told, host.file.read_text()) == (set(), TEMPLATE)


def test_each_of_its_examples_is_valid(settings_of, ssh_key):
    filled = re.sub(r"ssh-ed25519 .*", ssh_key, TEMPLATE).replace("HASH", HASH)
    settings = settings_of(re.sub(r"^# (?=\w+ = )", "", filled, flags=re.MULTILINE))
    assert settings.mistakes == []
    assert {it.name for it in settings.entries} == set(RULES) - {"certificate", "private_key"}


def test_the_manual_has_each_setting():
    manual = (REPOSITORY / "docs/reference/settings.md").read_text()
    assert [name for name in RULES if f"`{name}`" not in manual] == ["certificate", "private_key"]


@each_way_of_saving
def test_a_file_works_however_it_was_saved(host, ssh_key, mark, encoding, newline):
    lines = [
        'HostName="Rack-7"  # Für uns.',
        "",
        f"  ssh-key\t= {ssh_key} jürgen",
        f"proxy = {PROXY}",
        "vlan = x",
    ]
    mistakes = host.boot(mark + newline.join(lines).encode(encoding))
    for _ in range(2):
        assert mistakes == ["brood-settings.txt, line 5: vlan must be a number from 1 to 4094"]
        assert host.rendered("hostname") == "rack-7"
        assert host.rendered("ssh/root").startswith(ssh_key)
        assert f"https_proxy={PROXY}\n" in host.rendered("proxy.env")
        mistakes = host.boot()
    left = host.file.read_bytes().decode("utf-16" if "16" in encoding else encoding)
    assert "hunter2" not in left and "Für uns" in left


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("adress = 192.0.2.7/24", "did you mean address?"),
        ("address: 192.0.2.7/24", "not NAME = VALUE"),
        ("address = 192.0.2.7", "with its prefix length"),
        ("gateway = 192.0.2.1", "needs an address"),
        ("vlan = 7", "needs a port or a bond"),
        ("port = eno1 eno2", "need a bond"),
        ("dns = fe80::1%[Network]", "an IP address"),
        ("hostname = b", "already set"),
        ("ssh_key = AAAAC3Nza", "an OpenSSH public key"),
        ("api_domain = 192.0.2.7", "a domain"),
        ('api_key = a"] ' + HASH, "a name, and then the hash"),
        ("proxy = http://a/$(b)", "a URL"),
        ("mirror = yes", "two data_disk lines"),
        ("secret = ../../etc/shadow", "paste it in again"),
        ("-----BEGIN CERTIFICATE-----", "lost its END line"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_spoils_no_other(host, ssh_key, line, why):
    (mistake,) = host.boot(f"hostname = a\n{line}\nssh_key = {ssh_key}\n")
    assert mistake.startswith("brood-settings.txt, line 2: ") and why in mistake
    assert (host.rendered("hostname"), host.rendered("ssh/root")) == ("a", f"{ssh_key}\n")


@pytest.mark.parametrize(
    "secret",
    [
        "proxy = http://me:hunter2@proxy.test",
        "proxy = me:hunter2@proxy.test",
        "proxy = http://me:hunter2 and/more@proxy.test",
        "# proxy = http://me:hunter2@proxy.test",
        "prxy http://me:hunter2@proxy.test",
        f"api_key = ci e2b_{'0' * 33}hunter2",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n-----END OPENSSH PRIVATE KEY-----",
        "key = -----BEGIN PRIVATE KEY-----\n\nhunter2\n\n",
        "# -----BEGIN PRIVATE KEY-----\n# hunter2\n# -----END PRIVATE KEY-----",
        "-----BEGIN PRIVATE KEY-----\nsome text!\nhunter2\n-----END PRIVATE KEY-----",
        "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE----------BEGIN PRIVATE KEY-----\nhunter2\n",
    ],
)
def test_a_secret_leaves_the_file_and_is_never_shown_even_when_it_is_a_mistake(host, secret):
    mistakes = host.boot(f"{secret}\nhostname = a\nvlan = 0\n")
    assert "hunter2" not in host.file.read_text() + "".join(mistakes) + host.rendered("settings.json")
    assert host.rendered("hostname") == "a"
    assert f"line {secret.count(chr(10)) + 3}: vlan must be" in "".join(mistakes)
    assert {file.stat().st_mode & 0o777 for file in (places.STATE / "secrets").iterdir()} == {0o600}


def test_deleting_a_secrets_line_drops_the_setting(host):
    host.boot(f"proxy = {PROXY}\n")
    assert (places.RUNTIME / "proxy.env").stat().st_mode & 0o777 == 0o400
    host.boot("")
    assert (host.rendered("proxy.env"), "brood" in host.told) == (None, True)


def test_erasing_that_a_power_cut_stopped_goes_on(host, monkeypatch):
    fills = []
    monkeypatch.setattr(secrets, "fill", fills.append)
    (places.BOOT / secrets.ZEROS).touch()
    host.boot("")
    assert (len(fills), list(places.BOOT.iterdir())) == (1, [host.file])


@pytest.mark.parametrize(
    ("content", "why"),
    [(b"#" * (1 << 20), "over the limit"), ("hostname = a".encode("utf-16")[:-1], "cut short")],
    ids=["large", "truncated"],
)
def test_a_file_that_cannot_be_read_is_named_and_kept(host, content, why):
    (mistake,) = host.boot(content)
    assert why in mistake and host.file.read_bytes() == content


def test_no_damage_to_a_file_stops_the_boot(host):
    whole = (
        f"bond = 802.3ad\naddress = 192.0.2.7/24\nvlan = 5\nproxy = {PROXY}\napi_key = a {HASH}\nmtu = 9000\n"
    )
    generator = random.Random(1)
    for _ in range(300):
        damaged = bytearray(whole.encode(generator.choice(["utf-8", "utf-16"])))
        for _ in range(generator.randint(1, 6)):
            damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        assert "".join(host.boot(bytes(damaged))).isprintable()
        for content in host.network().values():
            assert all(re.fullmatch(r"\[\w+\]|\w+=[\w.:/!*-]+", line) for line in content.splitlines())


def test_sources_win_in_order_by_subject_and_keys_add_up(host, ssh_key):
    host.declare(settings="dns = 192.0.2.1")
    host.seed(
        "user-data", f"hostname = seed\nvlan = 7\nport = eno2\ntime_server = seed.test\nssh_key = {ssh_key}"
    )
    (places.STATE / "credential").write_text(f"hostname = credential\ndns = 192.0.2.3\nssh_key = {ssh_key}2")
    assert host.boot("dns = 192.0.2.2\naddress = 192.0.2.7/24") == []
    settings = apply.current_settings()
    found = [settings.all(name) for name in ("dns", "hostname", "time_server", "vlan")]
    assert found == [["192.0.2.1"], ["credential"], ["seed.test"], []]
    assert len(settings.all("ssh_key")) == 2


def test_a_flake_takes_over_what_it_declares_but_the_keys_and_the_address_stay(host):
    host.boot(f"hostname = a\nproxy = {PROXY}\napi = on\napi_key = ci {HASH} admin\naddress = 192.0.2.7/24")
    host.declare(declared=["hostname", "proxy", "api"])
    host.boot()
    assert [host.rendered(it) for it in ("hostname", "proxy.env", "tls.pem", "firewall/api.nft")] == [
        None
    ] * 4
    assert host.rendered("brood.toml") == f'[keys."ci"]\nsha256 = "{HASH}"\nadmin = true\n'
    assert host.told == {"brood", "brood-hostname", "nftables", "nix-daemon"}
    assert "Address=192.0.2.7/24" in host.network()["port-0.network"]


def test_a_key_that_the_flake_has_rotated_is_named_until_its_line_is_gone(host):
    host.declare(keys={"ci": "cd" * 32})
    (mistake,) = host.boot(f"api_key = ci {HASH} admin")
    assert "line 1: the flake has taken this key over" in mistake and host.rendered("brood.toml") is None


def test_a_nocloud_drive_that_cannot_be_read_leaves_the_data_disks_in_doubt(host):
    host.seed("failure", "mount failed")
    assert [it.why for it in apply.current_settings().doubts("data_disk")] == ["mount failed"]


def test_a_host_from_the_first_release_ignores_a_nocloud_drive(host):
    assert not sources.follows_nocloud(places.STATE)
    places.SYSTEMD_RUNTIME.mkdir()
    (places.SYSTEMD_RUNTIME / "first-boot").touch()
    assert sources.follows_nocloud(places.STATE)


@each_way_of_saving
def test_a_command_changes_one_setting_and_keeps_the_rest(host, mark, encoding, newline):
    host.boot(mark + newline.join(["# Für uns.", "API = off", "hostname = a"]).encode(encoding))
    sources.change(host.file, {"api": "on"})
    assert host.boot() == []
    assert (host.rendered("hostname"), apply.current_settings().get("api")) == ("a", "yes")
