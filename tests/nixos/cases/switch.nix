# A switch to another release, and the rollback, with live sandboxes and under load.
{
  nodes.machine =
    { pkgs, ... }:
    {
      imports = [ ../machine.nix ];

      services.brood.templates.idle = {
        packages = [ pkgs.coreutils ];
        hot = 2;
      };

      specialisation.next.configuration = ../next.nix;
    };

  steps = ''
    boot(machine)
    host = Host(machine.succeed)
    host.sh("brood-with-base true")
    holder = host.pid("brood-workers.service")
    count_idle = """brood pool ls --json | jq -e '.[] | select(.template == "idle").hot'"""

    def release_of(worker):
        return host.sh(f"readlink /nix/var/nix/gcroots/brood/{worker}")

    def has_bpf(command):
        return "bpf" in host.sh(f"brood {command} -- cat /proc/filesystems")

    for specialisation in ("next", None):
        with subtest(f"switch to {specialisation or 'the booted system'}"):
            old_members = host.full_pool("idle", hot=2)

            with host.undisturbed("base") as sandbox, host.repeating("watch", count_idle) as counts:
                old_release = release_of(sandbox)
                host.switch(specialisation)
                eventually(lambda: not host.full_pool("idle", hot=2) & old_members, "the pool has rolled over")

                package = host.sh("dirname $(realpath /run/current-system/sw/bin/brood)")
                for unit, program in (("brood", "brood-daemon"), ("brood-net", "brood-net"), ("brood-zygote", "brood-zygote")):
                    assert host.sh(f"readlink /proc/{host.pid(unit)}/exe") == f"{package}/{program}"
                assert host.pid("brood-workers.service") == holder

                # Only the next release's kernel has BPF.
                assert has_bpf("run idle") == (specialisation == "next")
                assert has_bpf(f"exec {sandbox}") != (specialisation == "next")

                assert old_release not in {release_of(member) for member in host.full_pool("idle", hot=2)}
                assert f"/gcroots/brood/{sandbox}" in host.sh(f"nix-store --query --roots {old_release}")

            assert "0" not in counts, "the pool ran empty"
            machine.wait_until_fails(f"test -L /nix/var/nix/gcroots/brood/{sandbox}")
            eventually(
                lambda: old_release not in host.sh("ls -l /nix/var/nix/gcroots/brood || true"),
                "nothing holds the old release",
            )

    host.sh("brood doctor >&2")
  '';
}
