# The file system with the templates, the snapshots and the sandboxes' disks.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  program = import ./program.nix pkgs;
  # A switch remounts a file system whose device has changed, under the running sandboxes. So this name is fixed.
  device = "/dev/disk/by-partlabel/brood-data";
  systemctl = lib.getExe' config.systemd.package "systemctl";
in
{
  fileSystems."/var/lib/brood" = {
    inherit device;
    # On XFS a sandbox's disk is a reflink.
    fsType = "xfs";
    options = [
      # Without it the daemon stays down, but SSH must still come up.
      "nofail"
      # Every restore reads a snapshot, which is no reason to write.
      "noatime"
      "nodev"
      "nosuid"
    ];
  };

  # If a flake has udev assemble arrays, that must not start ours from a disk that has fallen behind.
  boot.swraid.mdadmConf = "ARRAY <ignore> name=brood-data";

  services.udev.packages = [
    (pkgs.writeTextDir "lib/udev/rules.d/70-brood-data.rules" (builtins.readFile ./data.rules))
  ];

  systemd.services.brood-data = {
    description = "Find, unlock or make the data partition";
    # A flake may mount something else there.
    enable = config.fileSystems."/var/lib/brood".device == device;
    wantedBy = [ "var-lib-brood.mount" ];
    before = [ "var-lib-brood.mount" ];
    after = [
      "brood-settings.service"
      "systemd-udev-trigger.service"
      # The firmware has said whether there is a TPM to wait for.
      "tpm2.target"
    ];
    unitConfig.DefaultDependencies = false;
    restartIfChanged = false;
    serviceConfig = {
      Type = "oneshot";
      RemainAfterExit = true;
      ExecStart = "${lib.getExe program} data-service";
      # systemd waits only 90 s for a device, and then gives up on all that needs it.
      ExecStartPost = lib.mkIf config.services.brood.startAtBoot "-${systemctl} --no-block start brood.service";
    };
  };
}
