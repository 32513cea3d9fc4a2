"""A stand-in for nixpkgs' binary cache, made of Debian's packages. docs/stand-in.md explains it."""
