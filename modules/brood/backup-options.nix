{ lib, ... }:

let
  inherit (lib) mkOption types;
  inherit (import ../common/options.nix lib) file optional;
in
{
  options.services.brood.backup = {
    enable = lib.mkEnableOption "backups on a timer, as `services.restic.backups.brood`";
    repository = mkOption {
      type = types.str;
      example = "s3:s3.example.com/backups";
      description = "restic's repository, which is made if it does not exist. Hosts can share one.";
    };
    passwordFile = file "A file on the host with the repository's password. Keep a copy elsewhere, since no backup opens without it.";
    environmentFile = optional types.str "A file on the host with variables for restic, such as the keys of a bucket.";
    schedule = mkOption {
      type = types.str;
      default = "daily";
      description = "When to back up, as systemd's `OnCalendar`. Each host waits up to half an hour more.";
    };
    keep = mkOption {
      type = types.attrsOf types.ints.positive;
      default = {
        last = 7;
        daily = 7;
        weekly = 4;
      };
      description = "Which of this host's backups stay, as restic's `--keep-NAME`. With none, all of them stay.";
    };
    maxHours = mkOption {
      type = types.ints.positive;
      default = 48;
      description = "On an appliance, `brood doctor` warns and an alert fires when the last backup is older than this.";
    };
  };
}
