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
  finish = import ./script.nix pkgs ./finish-image.sh [
    pkgs.e2fsprogs
    pkgs.mtools
    pkgs.util-linux
  ];

  # Unlike a repart image, this one has a registered store and an installed boot loader, which a switch
  # needs.
  image = import "${modulesPath}/../lib/make-disk-image.nix" {
    inherit config lib pkgs;
    name = "brood-appliance";
    baseName = "brood";
    format = "raw";
    partitionTableType = "efi";
    label = rootLabel;
    # It cannot grow later, and a full one strands the host.
    bootSize = "1G";
    copyChannel = false;
    postVM = ''${finish} "$diskImage" ${../../pkgs/brood-appliance/brood-settings.txt}'';
  };

  installer = import "${modulesPath}/../lib/eval-config.nix" {
    inherit lib;
    system = null;
    specialArgs.appliance = config;
    modules = [
      ../installer
      { nixpkgs = { inherit pkgs; }; }
    ];
  };
in
{
  system.build = {
    applianceImage = lib.overrideDerivation image (_: {
      # A VM installs the boot loader. That takes only a minute or two when QEMU has to emulate it.
      requiredSystemFeatures = [ ];
      # It holds the system whole, and the installer must not carry that a second time.
      unsafeDiscardReferences.out = true;
    });
    applianceInstaller = installer.config.system.build.media;
  };

  boot.initrd = {
    systemd.enable = true;
    systemd.repart.enable = true;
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
    # Apart from the root, so that sandboxes that fill it cannot block an update. brood-data.service formats
    # it, once the settings are known, and gives it its lasting label.
    "20-data" = {
      Type = "linux-generic";
      Label = "brood-new";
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
  };
}
