# The gateway's haproxy.cfg, for HAProxy 3.0 or later. docs/reference/gateway.md describes the routes.
#
# It needs no nixpkgs, so that the lab runs the same text as NixOS. HAProxy finds each certificate's key at the same
# path with ".key" after it.
{
  # By name, each with its `id` and its `address`, which is HOST:PORT.
  hosts,
  listen,
  # Null for plain HTTP.
  certificate,
  # The client certificate that hosts see, and the authority of theirs.
  identity,
  ca,
  # The name in the hosts' preview_url.
  domain,
  metrics ? null,
  statusPort ? 7072,
  maxConnections ? 20000,
}:

let
  inherit (builtins) concatStringsSep toFile;
  eachHost = line: concatStringsSep "\n" (map line (builtins.attrNames hosts));

  byId = toFile "brood-ids.map" (eachHost (name: "${hosts.${name}.id} ${name}") + "\n");
  byName = toFile "brood-names.map" (eachHost (name: "${name} ${name}") + "\n");
  byKey = toFile "brood-keys.map" (import ./ring.nix hosts);

  # A certificate is checked against the SNI, for which HAProxy 3.3 and later would take the client's Host header.
  server =
    name: options:
    "  server ${name} ${hosts.${name}.address} verifyhost ${name} sni str(${name}) check-sni ${name} ${options}";
  tracking = name: server name "track host_${name}/${name}";
  bind = address: "bind ${address}${if builtins.substring 0 4 address == "[::]" then " v4v6" else ""}";
  mutualTls = "default-server ssl verify required ca-file ${ca} crt ${identity} init-addr libc,none";

  # As the daemon writes its errors.
  error =
    status: code: message:
    ''status ${status} content-type application/json lf-string '{"code":"${code}","message":"${message}"}' '';

  defaults = name: host: rest: ''
    defaults ${name}
      mode http
      ${mutualTls}
      balance roundrobin
      option abortonclose
      option http-no-delay
      timeout connect 3s
      timeout http-request 30s
      timeout http-keep-alive 30s
      timeout client-fin 30s
      # A command can be silent for days. Keep-alive probes find the peers that have vanished.
      timeout client 24d
      timeout server 24d
      option tcpka
      clitcpka-idle 60s
      srvtcpka-idle 10s
      srvtcpka-intvl 5s
      srvtcpka-cnt 4
      http-error ${
        error "503" "host_unreachable" "the gateway cannot reach ${host}"
      } hdr brood-refusal host_unreachable hdr retry-after 1
      http-error ${
        error "502" "host_hung_up" "the host hung up on the gateway, and may have carried out the request"
      }
      ${concatStringsSep "\n  " rest}
  '';

  # A daemon that restarts leaves handshakes waiting on its socket, for up to a minute. The tries end at once when
  # the socket is gone too.
  patient = [
    "retries 30"
    "option redispatch"
  ];
  # Only when nothing was sent, or the host has answered 425, which it does if it has started nothing.
  elsewhere = [
    "retries 8"
    "option redispatch 1"
    "retry-on conn-failure 425"
    "option http-buffer-request"
  ];
  # On a connection that had been idle, a host that has died could not be told from one that dies at work.
  creating = [
    "option http-server-close"
    "http-reuse never"
    "http-after-response set-status 429 if { status 425 } { res.hdr(brood-refusal) -m str at_capacity }"
    "http-after-response set-status 503 if { status 425 }"
  ];
  named = "the host %[var(txn.host)]";
in
''
  global
    maxconn ${toString maxConnections}
    # There is no "log", whose lines have each URL, and so tokens. Changes of state go to standard error.
    # Only a request that fits can be sent to a second host.
    tune.bufsize 65536
    # The E2B SDKs put the commands of all their sandboxes on one connection.
    tune.h2.fe.max-concurrent-streams 1024
    ssl-default-server-options ssl-min-ver TLSv1.3
    ssl-default-bind-options ssl-min-ver TLSv1.2
    ssl-load-extra-files key

  ${defaults "clients" "any host" [ ]}
  frontend api from clients
    # HTTP/1.1 goes first, because older E2B SDKs fail on a connection of HTTP/2 that was closed while idle. HAProxy has
    # one idle timeout for all connections, and a longer one would hold for strangers too.
    ${bind listen}${if certificate == null then "" else " ssl crt ${certificate} alpn http/1.1,h2"}
    http-request del-header brood-route
    http-request set-header x-forwarded-proto ${if certificate == null then "http" else "https"}

    # The id, from where the daemon looks for it, and in its order.
    http-request set-var(txn.name) req.hdr(host),field(1,:),lower,rtrim(.)
    http-request set-var(txn.id) var(txn.name),field(1,.),field(2,-) if { var(txn.name) -m reg '^[0-9]+-[^.]+\.${
      builtins.replaceStrings [ "." ] [ "\\." ] domain
    }$' }
    http-request set-var(txn.id,ifnotset) req.fhdr(e2b-sandbox-id)
    http-request set-var(txn.id,ifnotset) path,field(4,/) if { path_beg /v1/sandboxes/ /v2/sandboxes/ }
    http-request set-var(txn.id,ifnotset) path,field(3,/) if { path_beg /sandboxes/ /template-files/ }
    # A volume's token starts with the id of its host too.
    http-request set-var(txn.id,ifnotset) http_auth_bearer if { path_beg /volumecontent/ }
    http-request set-var(txn.host) var(txn.id),bytes(0,6),map_str(${byId})

    acl has_host var(txn.host) -m found
    acl names_host req.fhdr(brood-host) -m found
    acl creates path /v1/sandboxes /v1/run /v1/code /sandboxes /v2/sandboxes
    http-request set-var(txn.host,ifnotset) req.fhdr(brood-host),map_str(${byName})
    http-request return ${
      error "404" "not_found" "the fleet has no host of the name in the Brood-Host header"
    } if names_host !has_host
    http-request set-header brood-route any if !has_host
    http-request set-var(txn.is_create) bool(true) if !has_host METH_POST creates
    acl is_create var(txn.is_create) -m found
    http-request set-var(txn.host) req.fhdr(idempotency-key),crc32(1),and(268435455),map_int(${byKey}) if is_create

    use_backend keyed_%[var(txn.host)] if is_create has_host
    use_backend host_%[var(txn.host)] if has_host
    use_backend creates if is_create { nbsrv(creates) gt 0 }
    default_backend any

  ${defaults "chosen" "any host" (elsewhere ++ creating)}
  backend creates from chosen
    option httpchk GET /fleet/health
    timeout check 10s
  ${eachHost (
    name:
    server name "weight 100 check inter 2s rise 1 agent-check agent-inter 1s agent-addr 127.0.0.1 agent-port ${toString statusPort} agent-send ${hosts.${name}.id}"
  )}

  # Listings, and creates while no host asks for any, which so get a host's own reason.
  backend any from chosen
  ${eachHost tracking}

  ${defaults "keyed" named (patient ++ creating)}
  ${eachHost (name: "backend keyed_${name} from keyed\n${tracking name}")}

  # The check only connects, so it passes while systemd holds the socket for a daemon that restarts.
  ${defaults "named" named patient}
  ${eachHost (name: "backend host_${name} from named\n${server name "check no-check-ssl inter 2s rise 1"}")}

  # HAProxy asks for weights in the clear. So it asks itself, and this passes the question on.
  defaults relay
    mode tcp
    ${mutualTls} alpn brood-weight weight 0
    timeout connect 3s
    timeout client 10s
    timeout server 10s
    retries 0

  listen weights from relay
    bind 127.0.0.1:${toString statusPort}
    tcp-request inspect-delay 3s
    tcp-request content reject if !{ req.len ge 6 }
    use-server %[req.payload(0,6),map_str(${byId})] if TRUE
  ${eachHost (name: server name "")}
''
+ (
  if metrics == null then
    ""
  else
    ''

      frontend metrics from clients
        ${bind metrics}
        maxconn 64
        http-request use-service prometheus-exporter if { path /metrics }
        http-request return status 404
    ''
)
