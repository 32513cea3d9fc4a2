import pytest
from brood_appliance import apply

STACKED = {
    "address": ["192.0.2.7/24"],
    "gateway": ["192.0.2.1"],
    "dns": ["192.0.2.53"],
    "vlan": ["100"],
    "bond": ["802.3ad"],
    "port": ["52:54:00:00:00:01", "eno2"],
}

VERSION_1 = """
version: 1
config:
  - {type: physical, name: eth0, mac_address: 52:54:00:00:00:01}
  - {type: physical, name: eno2}
  - {type: physical, name: eno3, subnets: [{type: dhcp}]}
  - {type: bond, name: b, bond_interfaces: [eth0, eno2], params: {bond-mode: 802.3ad}}
  - type: vlan
    name: b.100
    vlan_link: b
    vlan_id: 100
    subnets: [{type: static, address: 192.0.2.7, netmask: 255.255.255.0, gateway: 192.0.2.1}]
  - {type: nameserver, address: [192.0.2.53]}
"""

VERSION_2 = """
network:
  version: 2
  ethernets:
    first: {match: {macaddress: "52:54:00:00:00:01"}}
    eno2: {}
  bonds:
    b: {interfaces: [first, eno2], parameters: {mode: 802.3ad}}
  vlans:
    tagged:
      id: 100
      link: b
      addresses: [192.0.2.7/24]
      routes: [{to: default, via: 192.0.2.1}]
      nameservers: {addresses: [192.0.2.53]}
"""


def test_a_vlan_on_a_bond(host):
    assert host.boot("".join(f"{name} = {', '.join(values)}\n" for name, values in STACKED.items())) == []
    files = host.network()
    assert "PermanentMACAddress=52:54:00:00:00:01\n[Network]\nBond=bond0" in files["port-0.network"]
    assert "Name=eno2\n[Network]\nBond=bond0" in files["port-1.network"]
    assert "VLAN=vlan100" in files["bond.network"] and "DHCP" not in files["bond.network"]
    assert "DHCP=no\nAddress=192.0.2.7/24\n[Route]\nGateway=192.0.2.1" in files["vlan.network"]
    host.boot("")
    assert (host.network(), "systemd-networkd" in host.told) == ({}, True)


@pytest.mark.parametrize("mistake", ["vlan = x", "vlna = 5"])
def test_with_a_mistake_the_address_stays_and_dhcp_runs_too(host, mistake):
    host.boot(f"address = 192.0.2.7/24\n{mistake}")
    assert "DHCP=yes\nAddress=192.0.2.7/24" in host.network()["port-0.network"]


@pytest.mark.parametrize("content", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_both_versions_of_noclouds_network(host, content):
    host.seed("network-config", content)
    assert host.boot() == []
    assert {name: apply.current_settings().all(name) for name in STACKED} == STACKED


def test_noclouds_user_data_and_meta_data(host, ssh_key):
    host.seed("meta-data", f"local-hostname: meta\npublic-keys: {ssh_key}1")
    lines = [
        "#cloud-config",
        "fqdn: user.example.com",
        f"users: [default, {{name: root, ssh_authorized_keys: [{ssh_key}2]}}, {{name: guest, ssh_authorized_keys: [{ssh_key}3]}}]",
        "ntp: {servers: [ntp.test]}",
        "brood: |",
        "  encrypt = no",
        "  vlan = x",
    ]
    host.seed("user-data", "\r\n".join(lines))
    assert host.boot() == ["NoCloud's user-data, line 7: vlan must be a number from 1 to 4094"]
    settings = apply.current_settings()
    assert [settings.get(it) for it in ("hostname", "time_server", "encrypt")] == ["user", "ntp.test", "no"]
    assert sorted(settings.all("ssh_key")) == [f"{ssh_key}1", f"{ssh_key}2"]


@pytest.mark.parametrize(
    ("content", "mistake"),
    [
        ("version: 2\nethernets: [a\nb: c", "line 3: it is not valid YAML"),
        ("a: &a [1]\nb: *a", "line 2: it is not valid YAML, or it uses an alias"),
        ("[" * 5000, "nested too deeply"),
        ("\nversion: 3", "line 2: version must be"),
        (
            "version: 2\nethernets:\n a: {addresses: [192.0.2.7/24]}\n b: {addresses: [192.0.2.8/24]}",
            "line 4: only one",
        ),
        (
            'version: 2\nethernets:\n "a\\nb": {addresses: [192.0.2.7/24], mtu: "1\\n2"}',
            "line 3: mtu must be",
        ),
    ],
    ids=["syntax", "alias", "depth", "version", "two links", "line break"],
)
def test_a_mistake_in_nocloud_is_named(host, content, mistake):
    host.seed("network-config", content)
    assert mistake in host.boot()[0]
