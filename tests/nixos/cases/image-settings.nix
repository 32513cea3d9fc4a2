# First-boot settings from the boot partition, a flake that takes over from them, and that flake's backups.
{ hostPkgs, ... }:

{
  imports = [ ../flashed.nix ];

  tools = [ hostPkgs.openssl ];

  generations.own = {
    networking = {
      hostName = "from-flake";
      nameservers = [ "192.0.2.99" ];
    };
    services.brood = {
      e2b.domain = "flake.test";
      api.tls = {
        certificateFile = "/root/flake.crt";
        keyFile = "/root/flake.key";
      };
      backup = {
        enable = true;
        repository = "/var/backup";
        passwordFile = "/root/password";
        keep.last = 1;
      };
    };
  };

  # It reaches the host only through a VLAN, and stands in for a proxy.
  nodes.operator =
    { pkgs, ... }:
    {
      networking = {
        firewall.enable = false;
        vlans.tagged = {
          id = 100;
          interface = "eth1";
        };
        interfaces.tagged.ipv4.addresses = [
          {
            address = "192.0.2.1";
            prefixLength = 24;
          }
        ];
      };
      systemd.services.proxy = {
        wantedBy = [ "multi-user.target" ];
        script = "${pkgs.socat}/bin/socat -T 1 -u TCP-LISTEN:3128,fork OPEN:/run/proxied,creat,append";
      };
    };

  steps = ''
    import hashlib

    API_KEY = "e2b_" + "1" * 40
    PASSWORD = "proxy-password-7a1c"
    ssh_key = Path("key.pub").read_text().strip()

    def certificate(name):
        subject = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:*.{name}.test", "-addext", "basicConstraints=CA:FALSE"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        subprocess.run(["openssl", "req", "-x509", "-days", "10", *key, *subject, *files], check=True)
        return Path(f"{name}.crt").read_text(), Path(f"{name}.key").read_text()

    def sandboxes_seen_by_client(name):
        operator.succeed(f"echo {shlex.quote(Path(f'{name}.crt').read_text())} >/run/ca.crt")
        curl = f"curl -fsS --cacert /run/ca.crt --resolve api.{name}.test:443:192.0.2.7 -H 'X-API-Key: {API_KEY}'"
        return json.loads(operator.succeed(f"{curl} https://api.{name}.test/v1/sandboxes"))

    # Before any machine starts, since an emulated clock falls behind.
    chain, private_key = certificate("file")
    of_flake = certificate("flake")
    lines = [
        "# Für Rack 7.",
        f"ssh_key = {ssh_key}",
        "HostName = Rack-7",
        "bond = active-backup",
        "port = 52-54-00-12-99-01, 52:54:00:12:99:02",
        "vlan = 100",
        "address = 192.0.2.7/24",
        "gateway = 192.0.2.1",
        "dns = 192.0.2.53",
        "time_server = 192.0.2.123",
        f"proxy = http://me:{PASSWORD}@192.0.2.1:3128",
        "api = on",
        "api_domain = file.test",
        f"api_key = ci {hashlib.sha256(API_KEY.encode()).hexdigest()}",
        *chain.splitlines(),
        *private_key.splitlines(),
        "time_server = not a_server!",
    ]
    disk = flash("nvme", with_key=False)
    # An editor's earlier copy, now deleted, and then the file as PowerShell saves it.
    subprocess.run(["mcopy", "-i", f"{disk}@@8M", "-", "::old.tmp"], input=bytes(1 << 20) + PASSWORD.encode(), check=True)
    put_settings(disk, "\r\n".join(lines).encode("utf-16"))
    subprocess.run(["mdel", "-i", f"{disk}@@8M", "::old.tmp"], check=True)
    secrets = [PASSWORD.encode(), *(it.encode("utf-16-le") for it in (PASSWORD, private_key.splitlines()[2]))]
    assert all(holds(disk, it, end=GIB) for it in secrets)

    ports = "".join(
        f" -netdev vde,id=port{it},sock=$QEMU_VDE_SOCKET_1 -device virtio-net-pci,netdev=port{it},mac=52:54:00:12:99:0{it}"
        for it in (1, 2)
    )
    boot_operator()

    with powered(ports + boot_drive(disk)) as host:
        with subtest("a file from Windows sets the name, the network and the API"):
            host.wait_for_blessing()
            assert host.sh("hostname") == "rack-7"
            assert host.sh("grep -c 'Slave Interface' /proc/net/bonding/bond0") == "2"
            assert "via 192.0.2.1 dev vlan100" in host.sh("ip route show default")
            assert "Global: 192.0.2.53" in host.sh("resolvectl dns")
            assert "192.0.2.123" in host.sh("timedatectl show-timesync --property=SystemNTPServers")
            assert sandboxes_seen_by_client("file") == []
            host.check_no_unit_failed()

        with subtest("the bond outlasts a cable"):
            host.vm.send_monitor_command("set_link port1 off")
            operator.wait_until_succeeds("ping -c 1 192.0.2.7")
            host.vm.send_monitor_command("set_link port1 on")
            host.vm.send_monitor_command("set_link port2 off")
            operator.wait_until_succeeds("ping -c 1 192.0.2.7")

        with subtest("pulls go through the proxy"):
            host.refusal("brood template build pulled --image registry.test/absent")
            proxied = operator.succeed("cat /run/proxied")
            assert "CONNECT registry.test:443" in proxied and base64.b64encode(f"me:{PASSWORD}".encode()).decode() in proxied

        with subtest("the mistake is named with its line, and the certificate's end is near"):
            host.wait_for_console(f"* brood-settings.txt, line {len(lines)}: time_server must be")
            assert f"line {len(lines)}" in host.sh("brood doctor")
            assert host.checks()["certificate"]["status"] == "warning"
            left = host.metrics()['brood_appliance_certificate_expiry_seconds{certificate="api"}'] - time.time()
            assert 9 < left / 86400 < 10

        with subtest("no secret stays on the boot partition, or reaches the console or the journal"):
            assert not any(holds(disk, it, end=GIB) for it in secrets)
            assert PASSWORD not in host.console() + host.sh("journalctl")
            assert "Für Rack 7" in host.sh("iconv -f UTF-16 -t UTF-8 /boot/brood-settings.txt")

        with subtest("a flake takes over what it declares, and the address, the keys and the sandboxes stay"):
            sandbox = host.new_sandbox()
            for name, content in zip(("flake.crt", "flake.key", "password"), (*of_flake, "restic")):
                host.write(f"/root/{name}", content.encode())
            operator.succeed(
                "NIX_SSHOPTS=-oStrictHostKeyChecking=accept-new nixos-rebuild switch --no-reexec"
                f" --store-path {SYSTEMS['own']} --target-host root@192.0.2.7 </dev/null >&2"
            )
            host.wait_until("test $(hostname) = from-flake")
            assert "192.0.2.53" not in host.sh("resolvectl dns")
            assert sandboxes_seen_by_client("flake") == []
            assert host.has_its_memory(sandbox)
            assert "flake declares its API" in host.refusal("brood-appliance api on")
            host.check_no_unit_failed()
            operator.shutdown()

        with subtest("a backup that never ran grows old"):
            host.sh("systemctl is-active restic-backups-brood.timer && touch -d '3 days ago' /var/lib/brood-backup/*")
            assert host.checks()["backup"]["status"] == "warning"

        with subtest("a backup brings a sandbox back, and prunes only this host's own"):
            host.sh(f"brood pause {sandbox}")
            host.sh("restic-brood init")
            for options in ("--tag=brood --host=other", "--tag=other", "--tag=brood"):
                host.sh(f"echo older | restic-brood backup --stdin --stdin-filename=brood.backup {options}")
            host.sh("systemctl start restic-backups-brood")
            assert len(json.loads(host.sh("restic-brood snapshots --json"))) == 3
            assert host.checks()["backup"]["status"] == "passed"
            assert abs(host.metrics()["brood_appliance_backup_last_seconds"] - int(host.sh("date +%s"))) < 3600
            host.sh(f"brood rm {sandbox}")
            host.sh("restic-brood dump --tag=brood --host=from-flake latest brood.backup | brood restore -")
            host.sh(f"brood resume {sandbox}")
            assert host.has_its_memory(sandbox)
  '';
}
