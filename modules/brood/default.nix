{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.brood;
  configFile = (pkgs.formats.toml { }).generate "brood.toml" (
    lib.filterAttrs (_: value: value != null) cfg.settings
    // {
      kernel = "${cfg.kernel}/vmlinux";
      agent = lib.getExe cfg.agent;
    }
  );
in
{
  imports = [ ./options.nix ];

  config = lib.mkIf cfg.enable {
    assertions = [
      {
        assertion = pkgs.stdenv.hostPlatform.system == "x86_64-linux";
        message = "services.brood runs on x86_64-linux, not on ${pkgs.stdenv.hostPlatform.system}.";
      }
    ];

    environment = {
      systemPackages = [ cfg.package ];
      etc."brood/config.toml".source = configFile;
    };

    users = {
      users.brood = {
        isSystemUser = true;
        group = "brood";
      };
      groups.brood = { };
    };

    # The units come from the package. NixOS ignores their [Install] sections.
    systemd = {
      packages = [ cfg.package ];

      sockets = {
        brood.wantedBy = [ "sockets.target" ];
        brood-zygote.wantedBy = [ "sockets.target" ];
      };

      services = {
        brood = {
          wantedBy = lib.optional cfg.startAtBoot "multi-user.target";
          path = [
            pkgs.e2fsprogs
            pkgs.erofs-utils
          ];
          restartTriggers = [ configFile ];
          # A stop and a start would also stop the socket, and drop the requests queued on it.
          stopIfChanged = false;
        };
        brood-zygote.stopIfChanged = false;
        # Restarting it would kill every sandbox.
        brood-workers.restartIfChanged = false;
      };
    };
  };
}
