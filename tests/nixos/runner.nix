# What the cases have in common.
{ config, lib, ... }:

{
  options.steps = lib.mkOption {
    type = lib.types.lines;
    description = "The test script, which can use what is in host.py.";
  };

  config = {
    testScript = "${builtins.readFile ./host.py}\n\n${config.steps}";
    # Without KVM, QEMU would fall back to emulation, and the test would time out an hour later.
    qemu.forceAccel = true;
  };
}
