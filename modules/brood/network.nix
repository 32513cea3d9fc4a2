# What brood-net needs of the host. It makes its own namespace, its link brood0 and its nftables tables.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  link = "brood0";
in
{
  config = lib.mkIf config.services.brood.enable {
    boot = {
      # They would load on demand, but not under security.lockKernelModules.
      kernelModules = [
        "tun"
        "veth"
        "nf_conntrack_netlink"
        "nft_chain_nat"
        "nft_connlimit"
        "nft_ct"
        "nft_fib_inet"
        "nft_fib_netdev"
        "nft_limit"
        "nft_masq"
        "nft_reject_inet"
      ];
    };

    networking = {
      # A network manager would replace the link's address with one that it asks the guests for.
      dhcpcd.denyInterfaces = [ link ];
      networkmanager.unmanaged = [ "interface-name:${link}" ];
      # For filterForward. A packet must pass every table, so this opens nothing that brood's own close.
      firewall.extraForwardRules = ''iifname "${link}" accept comment "brood's sandboxes"'';
    };

    systemd = {
      network.networks."10-brood" = {
        matchConfig.Name = link;
        linkConfig.Unmanaged = true;
      };

      sockets.brood-net.wantedBy = [ "sockets.target" ];

      services.brood-net = {
        path = [
          pkgs.iproute2
          pkgs.nftables
        ];
        # A restart disturbs no guest, whereas a stop would take the socket with it, and so the daemon.
        stopIfChanged = false;
      };
    };
  };
}
