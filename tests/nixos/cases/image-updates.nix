# The flashed image is switched, rolled back, collected and rebooted, with sandboxes on it.
{
  imports = [ ../flashed.nix ];

  generations.next = ../next.nix;

  steps = ''
    twin = flash("twin")
    twin_written = twin.stat().st_mtime_ns

    with powered(drive(twin, "virtio-blk-pci") + boot_drive(flash("nvme"))) as host:
        boot_operator()
        host.wait_for_blessing()

        with subtest("a switch disturbs no command, and the first generation stays proven"):
            with host.undisturbed("base"):
                rebuild(f"switch --store-path {SYSTEMS['next']}")
            assert host.system() == SYSTEMS["next"]
            assert host.has_passed(STOCK) and not host.has_passed(SYSTEMS["next"])

        host.full_pool("base", hot=4)
        survivor = host.new_sandbox()
        its_release = host.sh(f"readlink /nix/var/nix/gcroots/brood/{survivor}")

        with subtest("nor does a rollback"):
            with host.undisturbed("base"):
                rebuild("switch --rollback")
            assert host.system() == STOCK

        with subtest("the garbage collector leaves a live sandbox what it runs, and takes it afterwards"):
            host.full_pool("base", hot=4)
            host.sh("nix-env --profile /nix/var/nix/profiles/system --delete-generations old")
            host.sh("systemctl start nix-gc.service")
            host.sh(f"test ! -e {SYSTEMS['next']} && test -e {its_release}/package/bin/brood-zygote")
            assert host.has_its_memory(survivor)
            host.sh(f"brood rm {survivor}")
            host.wait_until(f"! ls -l /nix/var/nix/gcroots/brood | grep {its_release}")
            host.sh(f"systemctl start nix-gc.service && test ! -e {its_release}")

        sandbox = host.new_sandbox()

        with subtest("a reboot brings a sandbox back"):
            host.reboot()
            host.wait_until(f"brood inspect {sandbox} --json | grep '\"state\": \"running\"'")
            assert host.has_its_memory(sandbox)
            host.check_no_unit_failed()

    assert twin.stat().st_mtime_ns == twin_written, "another flashed disk was written to"
  '';
}
