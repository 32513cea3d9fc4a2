# What the cases have in common.
{ config, lib, ... }:

let
  inherit (lib) mkOption types;
in
{
  options = {
    steps = mkOption {
      type = types.lines;
      description = "The test script, which can use what is in host.py.";
    };
    emulated = mkOption {
      type = types.bool;
      description = ''
        Whether it runs without KVM, against the stand-in cache. Of the lab's scenarios, it then runs only those that
        differ on NixOS.
      '';
    };
    emulatorFlags = mkOption {
      type = types.listOf types.str;
      # With time counted in instructions, a machine's own time-outs hold however slow the emulation is.
      default = lib.optionals config.emulated [
        "-cpu EPYC,check=off"
        "-icount shift=0"
      ];
      description = "What each QEMU gets last on its command line.";
    };
    emulatorKernelParams = mkOption {
      type = types.listOf types.str;
      # An emulated CPU does not speculate, and is very slow at the kernel's defences against that.
      default = lib.optionals config.emulated [
        "mitigations=off"
        "cryptomgr.notests"
      ];
      description = "What each kernel gets on its command line.";
    };
  };

  config = {
    testScript = ''
      EMULATED = bool(${if config.emulated then "1" else "0"})
      ${builtins.readFile ./host.py}

      ${config.steps}
    '';

    # Otherwise QEMU would quietly fall back to emulation, and the test would time out much later.
    qemu.forceAccel = !config.emulated;
    globalTimeout = (if config.emulated then 3 else 2) * 60 * 60;

    defaults = lib.mkIf config.emulated {
      virtualisation = {
        # Instructions can be counted on one only.
        cores = lib.mkForce 1;
        qemu.options = config.emulatorFlags;
      };
      boot.kernelParams = config.emulatorKernelParams;
      # The stand-in has no dhcpcd.
      networking.dhcpcd.enable = false;
    };
  };
}
