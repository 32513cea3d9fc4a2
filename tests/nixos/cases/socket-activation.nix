# Nothing runs until a request arrives, on the API's own socket or on a declared listener.
{
  nodes.machine =
    { lib, ... }:
    {
      imports = [ ../machine.nix ];

      services.brood = {
        startAtBoot = false;
        listeners.ci = {
          path = "/run/ci/brood.sock";
          group = "ci";
        };
      };
      users = {
        groups.ci = { };
        users.ci = {
          isSystemUser = true;
          group = "ci";
        };
      };

      specialisation.moved.configuration.services.brood.listeners.ci.path =
        lib.mkForce "/run/ci/moved.sock";
    };

  steps = ''
    boot(machine)
    host = Host(machine.succeed)

    with subtest("after the boot there are only sockets"):
        for unit in ("brood", "brood-net", "brood-zygote", "brood-workers"):
            assert host.pid(f"{unit}.service") == 0, unit

    with subtest("a listener starts the daemon, for its group alone"):
        for stranger in ("nobody -- brood --socket /run/ci/brood.sock", "ci -- brood"):
            assert "Permission denied" in machine.fail(f"runuser -u {stranger} ls 2>&1")
        assert host.pid("brood.service") == 0
        host.sh("runuser -u ci -- brood --socket /run/ci/brood.sock ls")
        assert host.pid("brood.service") != 0

    with subtest("a switch moves a listener, and drops no request on the others"):
        host.sh("brood-with-base true")
        with host.undisturbed("base"):
            host.switch("moved")
        assert host.sh("runuser -u ci -- brood --socket /run/ci/moved.sock run base -- echo moved") == "moved"
        machine.fail("test -e /run/ci/brood.sock")

    host.scenarios("test_restarts.py", "test_services.py")
  '';
}
