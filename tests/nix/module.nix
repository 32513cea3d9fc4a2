# Takes the example host, and fails unless services.brood shapes it as it should.
host:

let
  inherit (host.pkgs) lib;
  with' = module: (host.extendModules { modules = [ module ]; }).config;
  unit = name: host.config.systemd.units.${name}.text;
  evaluates = value: (builtins.tryEval (builtins.deepSeq value true)).success;

  expectations = {
    "both sockets listen from boot" =
      lib.all (name: host.config.systemd.sockets.${name}.wantedBy == [ "sockets.target" ])
        [
          "brood"
          "brood-zygote"
        ];
    "the daemon finds mkfs.erofs and mkfs.ext4" =
      lib.hasInfix "erofs-utils" (unit "brood.service")
      && lib.hasInfix "e2fsprogs" (unit "brood.service");
    "a switch keeps the API socket" = lib.hasInfix "X-StopIfChanged=false" (unit "brood.service");
    "a switch keeps the workers" = lib.hasInfix "X-RestartIfChanged=false" (
      unit "brood-workers.service"
    );
    "the daemon can wait for its first request" =
      (with' { services.brood.startAtBoot = false; }).systemd.services.brood.wantedBy == [ ];
    "a malformed duration is refused" =
      !evaluates (with' { services.brood.settings.ready_timeout = "soon"; }).services.brood.settings;
    "disabled, it adds no unit" =
      !(with' { services.brood.enable = lib.mkForce false; }).systemd.services ? brood;
  };
  failed = lib.attrNames (lib.filterAttrs (_: holds: !holds) expectations);
in
assert lib.assertMsg (failed == [ ]) "untrue: ${lib.concatStringsSep "; " failed}";
"${toString (lib.length (lib.attrNames expectations))} passed, 0 failed\n"
