# A system that runs from memory or from a stick, and does nothing but install an appliance. It has no network.
{
  appliance,
  config,
  lib,
  modulesPath,
  pkgs,
  utils,
  ...
}:

let
  program = import ../appliance/program.nix pkgs;
  image = "${appliance.system.build.applianceImage}/brood.img";

  # Of the stick's partition with the store. Sticks of different builds must not be taken for each other.
  storeGuid = lib.concatStringsSep "-" (
    builtins.match "(.{8})(.{4})(.{4})(.{4})(.{12}).*" (builtins.hashString "sha256" image)
  );

  # The appliance's own layout, so that its first boot finds nothing left to grow.
  partitions = appliance.systemd.repart.partitions // {
    "00-boot" = {
      Type = "esp";
      Label = "ESP";
      SizeMinBytes = "1G";
      SizeMaxBytes = "1G";
      # Otherwise it would count against the root's share.
      Weight = 0;
    };
  };
  layout = utils.systemdUtils.lib.definitions "brood-layout" (pkgs.formats.ini { listsAsDuplicateKeys = true; }) (
    lib.mapAttrs (_: Partition: { inherit Partition; }) partitions
  );

  findStore = import ../appliance/script.nix pkgs ./find-store.sh [ ];
in
{
  imports = [
    "${modulesPath}/installer/netboot/netboot.nix"
    "${modulesPath}/profiles/minimal.nix"
  ];

  system = {
    inherit (appliance.system) stateVersion;
    switch.enable = false;
    build.media = pkgs.callPackage ./media.nix { inherit config storeGuid; };
  };

  # Higher levels take many minutes over the image, for a few per cent.
  netboot.squashfsCompression = "zstd -Xcompression-level 6";

  # NixOS also asks for several threads, which not every kernel lets a mount choose. One long copy needs only one.
  fileSystems."/nix/.ro-store" = lib.mkImageMediaOverride {
    options = lib.mkForce [
      "loop"
      "x-initrd.mount"
    ];
  };

  boot = {
    inherit (appliance.boot) extraModulePackages kernelPackages;
    kernelParams = lib.filter (lib.hasPrefix "console=") appliance.boot.kernelParams ++ [
      # Other messages would push the question off the screen.
      "quiet"
    ];
    initrd = {
      availableKernelModules = [
        "ahci"
        "sd_mod"
        "uas"
        "usb_storage"
        "xhci_pci"
      ];
      systemd = {
        enable = true;
        storePaths = [ findStore ];
        services.brood-find-store = {
          description = "Find the installer's own files";
          requiredBy = [ "sysroot.mount" ];
          before = [ "sysroot.mount" ];
          after = [ "systemd-udev-trigger.service" ];
          unitConfig.DefaultDependencies = false;
          serviceConfig = {
            Type = "oneshot";
            RemainAfterExit = true;
            ExecStart = "${findStore} ${storeGuid}";
          };
        };
      };
    };
  };

  networking = {
    hostName = "brood-installer";
    useDHCP = false;
    firewall.enable = false;
    resolvconf.enable = false;
  };
  nix.enable = false;
  # It would start the volumes of the very disks that are to be erased.
  services.lvm.enable = false;
  services.timesyncd.enable = false;
  users.allowNoPasswordLogin = true;

  systemd.services = {
    "autovt@tty1".enable = false;
    "getty@tty1".enable = false;
    "serial-getty@ttyS0".enable = false;
    register-nix-paths.enable = false;

    brood-installer = {
      description = "Install the appliance";
      wantedBy = [ "multi-user.target" ];
      serviceConfig = {
        # It waits for the boot's own messages to end.
        Type = "idle";
        ExecStart = "${lib.getExe program} installer-service ${image} ${layout} ${storeGuid}";
        ImportCredential = "brood.settings";
        StandardError = "journal+console";
      };
    };
  };
}
