# The lab's whole suite, on a host that the module has set up.
{
  nodes.machine = ../machine.nix;

  steps = ''
    machine.wait_for_unit("multi-user.target")
    Host(machine.succeed).scenarios()
  '';
}
