# What is declared follows the configuration, by reload. What the API made is left alone.
{
  nodes.machine =
    { lib, pkgs, ... }:
    let
      image = pkgs.dockerTools.streamLayeredImage {
        name = "busybox";
        contents = [ pkgs.busybox ];
      };
    in
    {
      imports = [ ../machine.nix ];

      services.brood.templates = {
        kept = {
          packages = [ pkgs.coreutils ];
          hot = 1;
        };
        changed = {
          inherit image;
          hot = 1;
          env.VERSION = "1";
        };
        dropped = {
          inherit image;
          parked = 1;
        };
      };

      specialisation = {
        edited.configuration.services.brood.templates = {
          changed = {
            parked = 2;
            env.VERSION = lib.mkForce "2";
          };
          dropped.enable = false;
          added = {
            inherit image;
            hot = 1;
          };
        };
        bare.configuration.services.brood.templates = lib.mkForce { };
      };
    };

  steps = ''
    boot(machine)
    host = Host(machine.succeed)
    daemon = host.pid("brood.service")

    with subtest("declared pools fill at boot"):
        kept = host.full_pool("kept", hot=1)
        host.full_pool("changed", hot=1)
        host.full_pool("dropped", hot=0, parked=1)

    with subtest("the API cannot change what is declared"):
        for change in ("template rm kept", "pool set kept --hot 2"):
            assert "declared in the configuration" in machine.fail(f"brood {change} 2>&1")

    host.sh("brood-with-base true")
    by_api = host.full_pool("base", hot=4)

    with subtest("a switch adds, changes and removes templates, and touches no other"):
        host.switch("edited")
        host.full_pool("added", hot=1)
        host.full_pool("changed", hot=1, parked=2)
        eventually(lambda: set(host.templates()) == {"added", "base", "changed", "kept"}, "one is dropped")
        assert host.sh("brood run changed -- sh -c 'echo $VERSION'") == "2"
        assert host.full_pool("kept", hot=1) == kept

    with subtest("with nothing declared, the API's template remains"):
        host.switch("bare")
        eventually(lambda: set(host.templates()) == {"base"}, "the declared templates are gone")
        assert host.full_pool("base", hot=4) == by_api

    assert host.pid("brood.service") == daemon, "a switch restarted the daemon"
    host.scenarios("test_configuration.py", "test_pools.py")
  '';
}
