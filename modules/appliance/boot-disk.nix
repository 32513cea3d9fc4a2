# How the initrd finds the disk that was booted, among any others.
{ lib, pkgs, ... }:

let
  find = import ./script.nix pkgs ./find-boot-disk.sh [ ];
in
{
  boot.initrd = {
    # Whatever a server may boot from.
    availableKernelModules = [
      # NVMe and SATA
      "ahci"
      "nvme"
      "sd_mod"
      "vmd"
      # RAID and SAS controllers
      "aacraid"
      "arcmsr"
      "hpsa"
      "megaraid_sas"
      "mpi3mr"
      "mpt3sas"
      "smartpqi"
      # USB and SD cards
      "sdhci_pci"
      "uas"
      "usb_storage"
      "xhci_pci"
      # KVM, Hyper-V and VMware
      "hv_storvsc"
      "mptspi"
      "virtio_blk"
      "virtio_pci"
      "virtio_scsi"
      "vmw_pvscsi"
    ];

    # To look into boot partitions.
    supportedFilesystems.vfat = true;

    services.udev.packages = [
      (pkgs.writeTextDir "lib/udev/rules.d/61-brood-boot-disk.rules" (
        builtins.readFile ./boot-disk.rules
      ))
    ];

    systemd = {
      storePaths = [ find ];
      extraBin = lib.genAttrs [ "lsblk" "sfdisk" ] (lib.getExe' pkgs.util-linuxMinimal);
      services.brood-find-boot-disk = {
        description = "Find the disk that was booted";
        wantedBy = [ "initrd.target" ];
        after = [
          "systemd-modules-load.service"
          "systemd-udev-trigger.service"
        ];
        before = [ "initrd-root-device.target" ];
        unitConfig.DefaultDependencies = false;
        serviceConfig = {
          Type = "oneshot";
          RemainAfterExit = true;
          ExecStart = find;
        };
      };
    };
  };
}
