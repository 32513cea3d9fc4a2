# The image of the template `base`: Nix's packages, laid out as the Linux system that agents and their tools expect.
{
  lib,
  pkgs,
  buildEnv,
  dockerTools,
  glibc,
  nodejs,
  pam,
  python3,
  stdenv,
  sudo,
  writeShellScriptBin,

  name ? "brood-base",
  # Their programs go on PATH, and the loader finds their libraries.
  extraPackages ? [ ],
  # As for python3.withPackages.
  extraPythonPackages ? _: [ ],
}:

let
  path = "/usr/local/sbin:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin";

  python = python3.withPackages (packages: [ packages.pip ] ++ extraPythonPackages packages);

  # The Python that can install packages is the one in /usr/local. A link to it would lose sight of that folder.
  pythonCommand = command: writeShellScriptBin command ''exec /usr/local/bin/python3 "$@"'';
  pipCommand = command: writeShellScriptBin command ''exec /usr/local/bin/python3 -P -m pip "$@"'';
  # npm would otherwise look for its settings, and install, beside Node.js in the store.
  npmCommand =
    command:
    writeShellScriptBin command ''
      export npm_config_globalconfig=''${npm_config_globalconfig:-''${NPM_CONFIG_GLOBALCONFIG:-/etc/npmrc}}
      exec ${nodejs}/bin/${command} "$@"
    '';
  commands = [
    (pythonCommand "python")
    (pythonCommand "python3")
    (pythonCommand python3.executable)
    (pipCommand "pip")
    (pipCommand "pip3")
    (npmCommand "npm")
    (npmCommand "npx")
  ];

  tools = [
    glibc.bin
    nodejs
    python
    stdenv.cc
    pkgs.bashInteractive
    pkgs.binutils
    pkgs.bzip2
    pkgs.coreutils
    pkgs.curl
    pkgs.diffutils
    pkgs.file
    pkgs.findutils
    pkgs.gawk
    pkgs.getent
    pkgs.gitMinimal
    pkgs.gnugrep
    pkgs.gnumake
    pkgs.gnused
    pkgs.gnutar
    pkgs.gzip
    pkgs.hostname
    pkgs.iproute2
    pkgs.iputils
    pkgs.jq
    pkgs.less
    pkgs.nano
    pkgs.ncurses
    pkgs.openssh
    pkgs.openssl
    pkgs.patch
    pkgs.perl
    pkgs.procps
    pkgs.rsync
    pkgs.shadow
    pkgs.shadow.su
    pkgs.tzdata.out
    pkgs.unzip
    pkgs.util-linux
    pkgs.wget
    pkgs.which
    pkgs.xz
    pkgs.zip
    pkgs.zstd
  ];

  # What binary wheels and downloaded programs take for granted.
  libraries = [
    glibc
    stdenv.cc.cc
    pkgs.bzip2
    pkgs.expat
    pkgs.libxcrypt-legacy
    pkgs.openssl
    pkgs.xz
    pkgs.zlib
    pkgs.zstd
  ];

  usr = buildEnv {
    name = "${name}-usr";
    paths = map lib.hiPrio commands ++ extraPackages ++ tools;
    # Several packages have a `kill`, for example. The first one counts.
    ignoreCollisions = true;
    extraPrefix = "/usr";
    pathsToLink = [
      "/bin"
      "/share/terminfo"
      "/share/zoneinfo"
    ];
  };
in
dockerTools.buildLayeredImage {
  inherit name;
  tag = "latest";
  # A host unpacks it at its first boot, and zstd does that several times as fast as gzip.
  compressor = "zstd";
  contents = [
    usr
    dockerTools.caCertificates
  ];
  fakeRootCommands = ''
    ln -s usr/bin bin
    ln -s usr/bin sbin
    ln -s bin usr/sbin
    source ${./template-image.sh}
    source ${./base-image.sh}
    ln -s ${pkgs.iana-etc}/etc/{protocols,services} etc
    add_system_files ${path}
    add_sudo ${lib.getExe sudo} ${pam}/lib/security ${path}
    add_loader ${glibc} ${glibc.bin}/bin/ldconfig ${lib.makeLibraryPath (libraries ++ extraPackages)}
    add_usr_local ${python3.interpreter} ${python} ${python3.sitePackages}
  '';
  config = {
    Cmd = [ "/bin/bash" ];
    Env = [
      "PATH=${path}"
      "LANG=C.UTF-8"
      "SSL_CERT_FILE=/etc/ssl/certs/ca-bundle.crt"
      "TZDIR=/usr/share/zoneinfo"
    ];
  };
}
