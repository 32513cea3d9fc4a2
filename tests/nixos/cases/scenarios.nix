# The lab's whole suite, on a host that the module has set up.
{
  nodes.machine = ../machine.nix;

  steps = ''
    boot(machine)
    Host(machine.succeed).scenarios()
  '';
}
