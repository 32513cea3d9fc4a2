# The installer as a USB image, and as files for a netboot. No VM is needed to make them.
{
  config,
  storeGuid,
  runCommand,
  writeText,
  dosfstools,
  mtools,
  util-linux,
}:

let
  inherit (config.system) build;
  settings = ../../pkgs/brood-appliance/brood-settings.txt;
  kernel = "${build.kernel}/${config.system.boot.loader.kernelFile}";
  options = "init=${build.toplevel}/init ${toString config.boot.kernelParams}";

  entry = writeText "installer.conf" ''
    title brood installer
    linux /bzImage
    initrd /initrd
    options ${options}
  '';

  # initrd.magic is iPXE's name for all the initrds joined together.
  ipxe = writeText "netboot.ipxe" ''
    #!ipxe
    kernel bzImage initrd=initrd.magic ${options} ''${cmdline}
    initrd initrd
    initrd brood-settings.txt /brood-settings.txt
    boot
  '';
in
runCommand "brood-installer"
  {
    nativeBuildInputs = [
      dosfstools
      mtools
      util-linux
    ];
  }
  ''
    mkdir -p $out/netboot boot/EFI/BOOT boot/loader/entries
    ln -s ${kernel} $out/netboot/bzImage
    ln -s ${build.netbootRamdisk}/initrd $out/netboot/initrd
    cp ${ipxe} $out/netboot/netboot.ipxe
    cp ${settings} $out/netboot/brood-settings.txt

    cp ${config.systemd.package}/lib/systemd/boot/efi/systemd-bootx64.efi boot/EFI/BOOT/BOOTX64.EFI
    cp ${kernel} boot/bzImage
    cp ${build.initialRamdisk}/initrd boot/initrd
    cp ${entry} boot/loader/entries/installer.conf
    install -m 644 ${settings} brood-settings.txt
    bash -euo pipefail ${./make-stick.sh} $out/brood-installer.img brood-settings.txt boot ${build.squashfsStore} ${storeGuid}
  ''
