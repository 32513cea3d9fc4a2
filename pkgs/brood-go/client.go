// Package brood is a client of brood's API. Most of it is generated from the OpenAPI file.
package brood

//go:generate go -C generator run . ../../brood/openapi.json ../api.gen.go

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
)

// DefaultSocket is where the daemon listens on its own host.
const DefaultSocket = "/run/brood/api.sock"

// Config says where the daemon is.
type Config struct {
	// Host is an http:// or https:// URL. Without one, Socket is used.
	Host string
	// APIKey is sent only to a Host.
	APIKey string
	// CAFile holds PEM certificates of the authorities to trust, in place of the system's.
	CAFile string
	// Socket is the path of a unix socket, by default [DefaultSocket].
	Socket string
}

// Client is safe for concurrent use. It sets no deadline on a request: the context does.
type Client struct {
	base, key string
	// HTTP/2 has no upgrades, so those have connections of their own.
	requests, upgrades *http.Client
}

// FromEnv reads BROOD_HOST, BROOD_API_KEY, BROOD_CA_FILE and BROOD_SOCKET, as the CLI does.
func FromEnv() (*Client, error) {
	return New(Config{
		Host:   os.Getenv("BROOD_HOST"),
		APIKey: os.Getenv("BROOD_API_KEY"),
		CAFile: os.Getenv("BROOD_CA_FILE"),
		Socket: os.Getenv("BROOD_SOCKET"),
	})
}

// New makes a client, which connects when it is first used.
func New(config Config) (*Client, error) {
	dialer := &net.Dialer{Timeout: 10 * time.Second}
	transport := &http.Transport{
		DialContext: dialer.DialContext,
		// A handshake waits while the daemon restarts.
		TLSHandshakeTimeout: 90 * time.Second,
		// Less than the daemon's 30 s, so that no request meets a connection as it closes.
		IdleConnTimeout:     20 * time.Second,
		MaxIdleConnsPerHost: 16,
		TLSClientConfig:     &tls.Config{},
	}
	client := &Client{base: "http://brood"}
	if config.Host == "" {
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", cmp.Or(config.Socket, DefaultSocket))
		}
	} else {
		host, err := url.Parse(config.Host)
		if err != nil || host.Host == "" || (host.Scheme != "http" && host.Scheme != "https") {
			return nil, fmt.Errorf("brood: the host %q is not an http:// or https:// URL", config.Host)
		}
		client.base, client.key = strings.TrimRight(config.Host, "/"), strings.TrimSpace(config.APIKey)
		if config.CAFile != "" {
			if transport.TLSClientConfig.RootCAs, err = readAuthorities(config.CAFile); err != nil {
				return nil, err
			}
		}
	}
	client.requests, client.upgrades = speaking(transport, true), speaking(transport, false)
	return client, nil
}

func speaking(transport *http.Transport, http2 bool) *http.Client {
	transport = transport.Clone()
	transport.Protocols = new(http.Protocols)
	transport.Protocols.SetHTTP1(true)
	transport.Protocols.SetHTTP2(http2)
	return &http.Client{Transport: transport}
}

func readAuthorities(path string) (*x509.CertPool, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("brood: cannot read the CA file: %w", err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("brood: %s has no PEM certificate", path)
	}
	return pool, nil
}

// RunInBackground creates a sandbox and starts a command in it. Both stay when the command has ended.
func (c *Client) RunInBackground(ctx context.Context, params RunParams, run Run) (Started, error) {
	body := struct {
		Run
		Background bool `json:"background"`
	}{run, true}
	header := fields{"Idempotency-Key": params.IdempotencyKey}
	return ask[Started](ctx, c, request{method: "POST", path: "/v1/run", header: header, json: body})
}

// ConnectPort opens a connection to a port of the sandbox. The context covers only the opening.
func (c *Client) ConnectPort(ctx context.Context, id string, port uint16) (io.ReadWriteCloser, error) {
	path := route("/v1/sandboxes/{id}/ports/{port}", id, port)
	body, err := open(ctx, c, request{method: "GET", path: path, header: fields{"Connection": "Upgrade", "Upgrade": "tcp"}})
	if err != nil {
		return nil, err
	}
	connection, ok := body.(io.ReadWriteCloser)
	if !ok {
		body.Close()
		return nil, fmt.Errorf("brood: GET %s was not upgraded; a proxy may be in the way", path)
	}
	return connection, nil
}
