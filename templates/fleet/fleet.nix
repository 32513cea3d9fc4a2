# The fleet. The hosts, the gateway, Prometheus and the roll-out all go by this.
{
  # Where clients reach the gateway. DNS and its certificate need this name and a wildcard below it.
  url = "https://sandboxes.example.com";

  gateway.address = "10.0.0.100";

  # A host's own settings, if it has any, are in hosts/NAME.nix.
  hosts = {
    brood-1.address = "10.0.0.1";
    brood-2.address = "10.0.0.2";
  };

  # Put these on each machine yourself, since whatever is in the flake can be read by all its users. Each
  # machine has a certificate of its own, with its name. brood's docs/fleet.md says how to make them.
  identity = {
    caFile = "/var/lib/secrets/fleet-ca.crt";
    certificateFile = "/var/lib/secrets/fleet.crt";
    keyFile = "/var/lib/secrets/fleet.key";
  };
}
