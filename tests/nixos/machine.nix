# An ordinary NixOS host with brood, as a test's VM.
{ lib, ... }:

{
  imports = [
    ../../modules/brood
    ./suite.nix
  ];

  services.brood.enable = true;

  virtualisation = {
    cores = 2;
    # A scenario starts a guest of 5 GiB.
    memorySize = 6144;
    emptyDiskImages = [ 32768 ];
    fileSystems."/var/lib/brood" = {
      device = "/dev/vdb";
      fsType = "xfs";
      autoFormat = true;
    };
  };

  boot = {
    # The test framework asks for acpi_pm, each reading of which is an exit to QEMU. The last one wins.
    kernelParams = lib.mkAfter [
      "clocksource=kvm-clock"
      "cgroup_favordynmods=1"
    ];
    # The framework would panic when a single cgroup runs out of memory.
    kernel.sysctl."vm.panic_on_oom" = 0;
  };
}
