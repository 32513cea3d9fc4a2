# The kernel, the hardware and the logs.
{ config, lib, ... }:

let
  inherit (lib) mkDefault;
in
{
  boot = {
    kernelParams = [
      # The screen, and the serial port that a server's management controller relays.
      "console=tty0"
      "console=ttyS0,115200"
      # Making a VM puts tasks into cgroups, which otherwise waits milliseconds for an RCU grace period.
      "cgroup_favordynmods=1"
      # Otherwise each guest's boot writes a line on the console, and a hostile one can keep writing.
      "kvm.report_ignored_msrs=0"
      # Nobody is at the console. A reboot uses up a try, and so leads back to a generation that works.
      "panic=10"
      "boot.panic_on_fail"
    ];

    kernel.sysctl = {
      # A kernel that a guest made oops is not to be trusted with the other guests.
      "kernel.panic_on_oops" = mkDefault 1;
      # These tell or give an escaped guest more than anything here needs.
      "kernel.dmesg_restrict" = mkDefault 1;
      "kernel.kptr_restrict" = lib.mkOverride 900 2;
      "kernel.unprivileged_bpf_disabled" = mkDefault 1;
      # So that the daemon can publish a web server's ports. Those of SSH and DNS stay root's.
      "net.ipv4.ip_unprivileged_port_start" = mkDefault 80;
    };
  };

  security.allowSimultaneousMultithreading = config.services.brood.appliance.smt;

  hardware = {
    # Most fixes for leaks between guests need new microcode.
    cpu.amd.updateMicrocode = mkDefault true;
    cpu.intel.updateMicrocode = mkDefault true;
    # Many servers' network cards do not start without theirs.
    enableRedistributableFirmware = mkDefault true;
    # Merged pages let a guest learn by timing what another holds. Clones share their snapshot anyway.
    ksm.enable = mkDefault false;
  };

  # Swap would leave tenants' memory on disk, and make warm members cold. There is no partition for it
  # either.
  zramSwap.enable = mkDefault false;

  systemd = {
    # A host that hangs resets itself, where it has a watchdog.
    settings.Manager = {
      RuntimeWatchdogSec = mkDefault "60s";
      RebootWatchdogSec = mkDefault "5min";
    };
    # Its shell needs a password that nobody has, whereas booting on may bring up SSH.
    enableEmergencyMode = mkDefault false;
    # A worker's core would hold its tenant's memory. Without the handler it would be written to a file.
    coredump.settings.Coredump = {
      Storage = mkDefault "none";
      ProcessSizeMax = mkDefault 0;
    };
  };

  # Logs must not take the room that the next generation needs.
  services.journald.extraConfig = lib.mkBefore "SystemMaxUse=1G";

  # Nobody reads manuals here, and each update would carry them.
  documentation.enable = mkDefault false;
}
