# First-boot settings from NoCloud's files and a systemd credential.
{ hostPkgs, ... }:

{
  imports = [ ../flashed.nix ];

  tools = [ hostPkgs.libisoburn ];

  steps = ''
    ssh_key = Path("key.pub").read_text().strip()

    def has_lease(host):
        # QEMU leases the same address as NoCloud gives, so the address itself does not tell.
        return "LeaseTimestampUSec" in host.sh("networkctl --json=short")

    # As Proxmox writes them.
    seed_files = {
        "meta-data": "instance-id: 1\n",
        "user-data": f"#cloud-config\nhostname: from-nocloud\nssh_authorized_keys:\n  - {ssh_key}\npackage_upgrade: true\n",
        "network-config": """version: 1
    config:
        - type: physical
          name: eth0
          mac_address: '52:54:00:12:34:56'
          subnets:
          - {type: static, address: '10.0.2.15', netmask: '255.255.255.0', gateway: '10.0.2.2'}
    """,
    }
    for name, content in seed_files.items():
        Path(name).write_text(content)
    subprocess.run(["xorriso", "-as", "mkisofs", "-V", "cidata", "-J", "-r", "-o", "seed.img", *seed_files], check=True)
    seed = drive(Path("seed.img").absolute(), "ide-cd")
    given = credential("brood.settings", b"dns = 192.0.2.54\ndata_disc = other\n")
    disk = flash("cloud", with_key=False)

    with powered(seed + given + boot_drive(disk)) as host:
        with subtest("NoCloud and a credential add up"):
            assert host.sh("hostname") == "from-nocloud"
            assert "Global: 192.0.2.54" in host.sh("resolvectl dns")
            assert "via 10.0.2.2" in host.sh("ip route show default proto static")

        with subtest("a line that may be about anything holds the data back and keeps DHCP on, until it is corrected"):
            host.wait_for_console("* the credential brood.settings, line 2: there is no such setting; did you mean data_disk?")
            host.wait_until("systemctl is-failed brood-data")
            assert "not made yet" in host.refusal("brood doctor")
            assert has_lease(host)
            host.sh("sed -i /data_disc/d /var/lib/brood-appliance/credential && brood-appliance apply")
            host.wait_until("brood run base -- true")
            assert not has_lease(host)
            assert "dynamic" not in host.sh("ip -4 address")
        host.power_off()

    with powered(boot_drive(disk)) as host:
        with subtest("both hold once their sources are gone"):
            assert host.sh("hostname") == "from-nocloud"
            assert "Global: 192.0.2.54" in host.sh("resolvectl dns")
            assert "via 10.0.2.2" in host.sh("ip route show default proto static")
  '';
}
