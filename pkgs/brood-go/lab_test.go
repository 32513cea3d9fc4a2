package brood_test

// These tests need a lab. tests/clients/test_go.py runs them.

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http/httptrace"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"brood"
)

// must(f())(t) is the result of a call that has to succeed.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		succeeds(t, err)
		return value
	}
}

func succeeds(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func fails(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
}

func sameBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("the %d bytes differ from the %d that were sent", len(got), len(want))
	}
}

func noise(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

type writerFunc func([]byte)

func (f writerFunc) Write(data []byte) (int, error) {
	f(data)
	return len(data), nil
}

func shell(script string) brood.Command { return brood.Command{Argv: []string{"sh", "-c", script}} }

var base = brood.CreateSandbox{Template: "base"}

func lab(t *testing.T) (context.Context, *brood.Client) {
	if os.Getenv("BROOD_TEST_SHELL") == "" {
		t.Skip("there is no lab")
	}
	return t.Context(), must(brood.FromEnv())(t)
}

func inLab(t *testing.T, command string) {
	connection := must(net.Dial("tcp", os.Getenv("BROOD_TEST_SHELL")))(t)
	defer connection.Close()
	must(fmt.Fprintf(connection, "%s </dev/null; echo $?; exit\n", command))(t)
	equal(t, string(must(io.ReadAll(connection))(t)), "0\n")
}

func TestLabLifecycle(t *testing.T) {
	ctx, c := lab(t)
	order := brood.CreateSandbox{Template: "base", Metadata: map[string]string{"job": "a b&c"}, Network: &brood.Network{Enabled: new(false)}}
	once := brood.CreateSandboxParams{IdempotencyKey: rand.Text()}
	id := must(c.CreateSandbox(ctx, once, order))(t).ID
	traced := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		if secure, ok := got.Conn.(*tls.Conn); ok && secure.ConnectionState().NegotiatedProtocol != "h2" {
			t.Error("TLS does not carry HTTP/2")
		}
	}})
	again := must(c.CreateSandbox(traced, once, order))(t)
	equal(t, again.ID, id)
	equal(t, *again.Network.Enabled, false)
	equal(t, len(must(c.ListSandboxes(ctx, brood.ListSandboxesParams{Metadata: "job=a b&c"}))(t)), 1)
	equal(t, len(must(c.ListSandboxes(ctx, brood.ListSandboxesParams{Metadata: "job=a b"}))(t)), 0)

	succeeds(t, c.WriteFile(ctx, id, brood.WriteFileParams{Path: "/tmp/mark"}, strings.NewReader("inherited")))
	child := must(c.ForkSandbox(ctx, id, brood.ForkSandbox{}))(t)[0]
	equal(t, *child.Parent, id)
	done := must(c.Exec(ctx, child.ID, shell("cat /tmp/mark; exit 3")))(t)
	equal(t, done.Stdout, "inherited")
	equal(t, done.Exit.Code, 3)

	equal(t, must(c.PauseSandbox(ctx, child.ID))(t).State, brood.SandboxStatePaused)
	_, err := c.ExecStream(ctx, child.ID, shell("true"), brood.Streams{})
	equal(t, brood.CodeOf(err), brood.ErrorCodePaused)

	events := must(c.FollowEvents(ctx))(t)
	succeeds(t, c.DeleteSandbox(ctx, id))
	for event, err := range events {
		succeeds(t, err)
		if event.ID != nil && *event.ID == id && event.Cause != nil {
			equal(t, *event.Cause, "deleted")
			break
		}
	}
	_, err = c.GetSandbox(ctx, id)
	equal(t, brood.CodeOf(err), brood.ErrorCodeNotFound)
	equal(t, strings.Contains(err.Error(), id), true)
	_, err = c.ListKeys(ctx)
	equal(t, brood.CodeOf(err), brood.ErrorCodeForbidden)
	_, err = must(brood.New(brood.Config{Host: os.Getenv("BROOD_HOST"), APIKey: "wrong"}))(t).ListTemplates(ctx)
	equal(t, brood.CodeOf(err), brood.ErrorCodeUnauthorized)
}

func TestLabSandbox(t *testing.T) {
	ctx, c := lab(t)
	// It answers one connection with what that sent, in capitals.
	server := shell(`exec perl -MIO::Socket::INET -e '$| = 1; $s = IO::Socket::INET->new(LocalPort => 8000, Listen => 1);
		print "up"; $c = $s->accept; print $c uc(scalar <$c>); exit 5'`)
	started := must(c.RunInBackground(ctx, brood.RunParams{}, brood.Run{Sandbox: base, Command: server}))(t)
	id := started.Sandbox.ID

	t.Run("a background command and its port", func(t *testing.T) {
		var answer []byte
		exit := must(c.Follow(ctx, id, started.Command, brood.Streams{Stdout: writerFunc(func([]byte) {
			connection := must(c.ConnectPort(ctx, id, 8000))(t)
			defer connection.Close()
			must(io.WriteString(connection, "hello\n"))(t)
			answer = must(io.ReadAll(connection))(t)
		})}))(t)
		equal(t, string(answer), "HELLO\n")
		equal(t, exit.Code, 5)
	})

	t.Run("files and a watch", func(t *testing.T) {
		changes := must(c.WatchFiles(ctx, id, brood.WatchFilesParams{Path: "/tmp"}))(t)
		data, path := noise(3<<20), "/tmp/a b&c"
		for change, err := range changes {
			succeeds(t, err)
			if change.Kind == brood.FileChangeWatching {
				// Its length is unknown to the client.
				succeeds(t, c.WriteFile(ctx, id, brood.WriteFileParams{Path: path, Mode: "600"}, io.MultiReader(bytes.NewReader(data))))
			} else if strings.HasSuffix(change.Path, "a b&c") {
				break
			}
		}
		equal(t, must(c.StatFile(ctx, id, brood.StatFileParams{Path: path}))(t).Mode, 0o600)
		file := must(c.ReadFile(ctx, id, brood.ReadFileParams{Path: path}))(t)
		defer file.Close()
		sameBytes(t, must(io.ReadAll(file))(t), data)
		_, err := c.ReadFile(ctx, id, brood.ReadFileParams{Path: "/missing"})
		equal(t, brood.CodeOf(err), brood.ErrorCodeNotFound)
	})

	t.Run("input that is not read", func(t *testing.T) {
		equal(t, must(c.ExecStream(ctx, id, shell("exit 4"), brood.Streams{Stdin: rand.Reader}))(t).Code, 4)
	})

	t.Run("a failed reader and a cancelled context kill the command", func(t *testing.T) {
		_, err := c.ExecStream(ctx, id, shell("cat"), brood.Streams{Stdin: iotest.ErrReader(io.ErrClosedPipe)})
		fails(t, err, io.ErrClosedPipe)
		short, cancel := context.WithCancel(ctx)
		defer cancel()
		_, err = c.ExecStream(short, id, shell("echo; exec sleep 1000"), brood.Streams{Stdout: writerFunc(func([]byte) { cancel() })})
		fails(t, err, context.Canceled)
		// Well before reattach_timeout would do it.
		deadline := time.Now().Add(10 * time.Second)
		for slices.ContainsFunc(must(c.ListCommands(ctx, id))(t), func(it brood.CommandInfo) bool { return it.Exit == nil }) {
			equal(t, time.Now().Before(deadline), true)
			time.Sleep(100 * time.Millisecond)
		}
	})

	t.Run("the sandbox ends first", func(t *testing.T) {
		_, err := c.ExecStream(ctx, id, shell("sleep 1000"), brood.Streams{OnStart: func(brood.Started) { succeeds(t, c.DeleteSandbox(ctx, id)) }})
		if brood.CodeOf(err) == "" {
			t.Fatalf("got %v, want an error of the API", err)
		}
	})
}

func TestLabRestart(t *testing.T) {
	ctx, c := lab(t)
	// More than all the buffers hold, so that both directions are under way at the restart.
	data := noise(8 << 20)
	var stdout, stderr bytes.Buffer
	var starts []brood.Started
	input, feed := io.Pipe()
	restarted := make(chan bool)
	go func() {
		feed.Write(data[:6<<20])
		<-restarted
		feed.Write(data[6<<20:])
		feed.Close()
	}()
	exit := must(c.RunStream(ctx, brood.Run{Sandbox: base, Command: shell("printf a >&2; cat; printf z >&2; exit 7")}, brood.Streams{
		Stdin:  input,
		Stderr: &stderr,
		Stdout: writerFunc(func(chunk []byte) {
			if stdout.Len() < 1<<20 && stdout.Len()+len(chunk) >= 1<<20 {
				inLab(t, os.Getenv("BROOD_TEST_RESTART"))
				close(restarted)
			}
			stdout.Write(chunk)
		}),
		OnStart: func(started brood.Started) { starts = append(starts, started) },
	}))(t)
	equal(t, exit.Code, 7)
	equal(t, stderr.String(), "az")
	sameBytes(t, stdout.Bytes(), data)
	equal(t, len(starts), 2)
	equal(t, starts[1].StdinOffset >= 1<<20 && starts[1].OutputOffset >= 1<<20, true)
}

func TestLabBuild(t *testing.T) {
	ctx, _ := lab(t)
	c := must(brood.New(brood.Config{Host: os.Getenv("BROOD_HOST"), APIKey: os.Getenv("BROOD_TEST_ADMIN_KEY")}))(t)
	var last brood.BuildEvent
	for event, err := range must(c.BuildTemplateStream(ctx, brood.BuildTemplate{Name: new("from-go"), Image: "oci:/images/base"}))(t) {
		succeeds(t, err)
		last = event
	}
	equal(t, last.Built.Template.ID, must(c.GetTemplate(ctx, "from-go"))(t).ID)

	junk := must(c.UploadImage(ctx, bytes.NewReader(noise(4096))))(t)
	var failure error
	for _, err := range must(c.BuildTemplateStream(ctx, brood.BuildTemplate{Name: new("junk"), Image: junk.Image}))(t) {
		failure = err
	}
	equal(t, brood.CodeOf(failure), brood.ErrorCodeBadImage)
}
