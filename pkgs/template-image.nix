# A docker archive of Nix packages, with what programs expect of any Linux system.
{
  dockerTools,
  packages,
}:

dockerTools.buildLayeredImage {
  name = "brood-image";
  tag = "latest";
  contents = packages ++ [
    dockerTools.binSh
    dockerTools.caCertificates
    dockerTools.usrBinEnv
  ];
  fakeRootCommands = "source ${./template-image.sh}";
  config = {
    Cmd = [ "/bin/sh" ];
    Env = [
      "PATH=/usr/local/bin:/usr/bin:/bin:/sbin"
      "LANG=C.UTF-8"
      "SSL_CERT_FILE=/etc/ssl/certs/ca-bundle.crt"
    ];
  };
}
