"""The API over TLS, on a host whose flake declares none."""
