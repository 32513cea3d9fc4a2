# The lab's haproxy.cfg, with its certificates in that folder.
folder:

import ../../modules/gateway/haproxy.nix {
  hosts = builtins.fromJSON (builtins.readFile ./hosts.json);
  listen = "127.0.0.1:443";
  certificate = "${folder}/public.pem";
  identity = "${folder}/gateway.pem";
  ca = "${folder}/ca.pem";
  domain = "brood.test";
  metrics = "127.0.0.1:8404";
  maxConnections = 400;
}
