# The image, and how it grows into a disk: boot partition, root, data.
{
  config,
  lib,
  modulesPath,
  pkgs,
  ...
}:

let
  inherit (lib) mkDefault;
  rootLabel = "brood-root";
  dataLabel = "brood-data";
  finish = import ./script.nix pkgs ./finish-image.sh [
    pkgs.e2fsprogs
    pkgs.mtools
    pkgs.util-linux
  ];
in
{
  # Unlike a repart image, this one has a registered store and an installed boot loader, which a switch
  # needs.
  system.build.applianceImage = import "${modulesPath}/../lib/make-disk-image.nix" {
    inherit config lib pkgs;
    name = "brood-appliance";
    baseName = "brood";
    format = "raw";
    partitionTableType = "efi";
    label = rootLabel;
    # It cannot grow later, and a full one strands the host.
    bootSize = "1G";
    copyChannel = false;
    postVM = ''${finish} "$diskImage"'';
  };

  boot.initrd = {
    systemd.enable = true;
    systemd.repart.enable = true;
    # For mkfs.xfs.
    supportedFilesystems.xfs = true;
  };

  # Partitions are matched by type and order, and the image's root has this type.
  systemd.repart.partitions = {
    # A fifth of the disk, within what several generations and their images need.
    "10-root" = {
      Type = "linux-generic";
      Weight = mkDefault 250;
      SizeMinBytes = mkDefault "16G";
      SizeMaxBytes = mkDefault "128G";
    };
    # Apart from the root, so that sandboxes that fill it cannot block an update. On XFS a sandbox's disk
    # is a reflink.
    "20-data" = {
      Type = "linux-generic";
      Label = dataLabel;
      Format = "xfs";
      Weight = mkDefault 1000;
      SizeMinBytes = mkDefault "4G";
    };
  };

  # boot-disk.rules keeps these names for the disk that was booted.
  fileSystems = {
    "/" = {
      label = rootLabel;
      fsType = "ext4";
      autoResize = true;
    };
    "/boot" = {
      label = "ESP";
      fsType = "vfat";
      # It holds the boot loader's random seed.
      options = [ "umask=0077" ];
    };
    "/var/lib/brood" = {
      device = "/dev/disk/by-partlabel/${dataLabel}";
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
  };
}
