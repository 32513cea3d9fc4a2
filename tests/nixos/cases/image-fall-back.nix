# Which generations of the flashed image pass their trial, and where the host goes from one that does not.
let
  few.services.brood.appliance.generations = 2;
in
{
  imports = [ ../flashed.nix ];

  generations = {
    good = {
      imports = [ few ];
      # Nothing listens there, so it never arrives.
      services.brood.templates.remote.pull = "127.0.0.1:5000/absent:1";
    };
    untried = few;
    unhealthy.imports = [
      few
      ../unhealthy.nix
    ];
  };

  steps = ''
    disk = boot_drive(flash("nvme"))
    boot_operator()

    # The check would otherwise go on for ten minutes.
    impatient = credential("systemd.unit-dropin.brood-health.service", b"[Service]\nTimeoutStartSec=20\n")

    with powered("-cpu max,-svm,-vmx" + impatient + disk) as host:
        with subtest("a first boot that fails its check stays up, and can be switched"):
            host.wait_until("journalctl -u brood-fall-back | grep 'no other generation has passed'")
            host.wait_for_console("turn on virtualisation")
            rebuild(f"switch --store-path {SYSTEMS['good']}")
            assert not host.has_passed(STOCK) and not host.has_passed(SYSTEMS["good"])

        room = int(host.sh("df --block-size=1M --output=avail /var/lib/brood").split()[1])
        host.sh(f"fallocate --length {room - 700}M /var/lib/brood/ballast && sync")

    with powered(disk) as host:
        with subtest("neither a full disk nor an absent registry fails a good generation"):
            host.wait_until("journalctl -b -u brood-health | grep 'no verdict'")
            host.sh("rm /var/lib/brood/ballast")
            host.wait_for_blessing()
            assert host.system() == SYSTEMS["good"] and host.has_passed(SYSTEMS["good"])
            assert "the template remote" in host.sh("brood host")

        with subtest("the host falls back by itself, to the last good generation although that was pruned"):
            for name in ("untried", "unhealthy"):
                rebuild(f"boot --store-path {SYSTEMS[name]}")
            assert host.metrics()["brood_appliance_fallen_back"] == 0
            host.sh("systemctl start nix-gc.service")
            assert SYSTEMS["good"] not in host.sh("realpath /nix/var/nix/profiles/system-*-link")
            host.reboot()
            host.wait_until(f"test /run/booted-system -ef {SYSTEMS['good']}")
            assert [entry.rpartition("+")[2] for entry in host.entries(SYSTEMS["unhealthy"])] == ["0-2.conf"]
            assert host.sh("brood run base -- echo served") == "served"
            assert host.metrics()["brood_appliance_fallen_back"] == 1
            host.wait_for_console("failed its trial")
  '';
}
