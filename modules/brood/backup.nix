# `brood backup` on a timer, into a restic repository.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (config.services) brood;
  inherit (brood) backup;
  stamps = "/var/lib/brood-backup";
  # systemd's %H would be the name from when it read the unit, which is before an appliance has named itself.
  ownName = "/run/restic-backups-brood/name";
in
{
  config = lib.mkIf (brood.enable && backup.enable) {
    services.restic.backups.brood = {
      inherit (backup) repository passwordFile environmentFile;
      initialize = lib.mkDefault true;
      # restic keeps no snapshot if this fails, whereas a pipe would leave it a truncated one.
      command = [
        (lib.getExe brood.package)
        "backup"
        "-"
      ];
      extraBackupArgs = [
        "--tag=brood"
        "--stdin-filename=brood.backup"
        # Another host may be pruning.
        "--retry-lock=1h"
      ];
      # Without the first two, it would also forget what others have put into the repository.
      pruneOpts = lib.optionals (backup.keep != { }) (
        [
          "--tag=brood"
          "--host=\${OWN_NAME}"
          "--retry-lock=1h"
        ]
        ++ lib.mapAttrsToList (name: count: "--keep-${name}=${toString count}") backup.keep
      );
      timerConfig = lib.mapAttrs (_: lib.mkDefault) {
        OnCalendar = backup.schedule;
        RandomizedDelaySec = "30min";
        Persistent = true;
      };
    };

    systemd = {
      services.restic-backups-brood = {
        environment = lib.mapAttrs (_: lib.replaceStrings [ "%" ] [ "%%" ]) config.networking.proxy.envVars;
        preStart = ''echo "OWN_NAME=$(uname --nodename)" >${ownName}'';
        serviceConfig = {
          EnvironmentFile = [ "-${ownName}" ];
          ExecStartPost = "${pkgs.coreutils}/bin/touch ${stamps}/succeeded";
        };
      };
      # The age counts from the newest of these files, so a backup that has never succeeded grows old too.
      tmpfiles.rules = [
        "d ${stamps} 0755 root root -"
        "f ${stamps}/enabled 0644 root root -"
      ];
    };
  };
}
