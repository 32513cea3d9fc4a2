package brood_test

// What a real daemon does not do on demand, from a scripted one on a unix socket.

import (
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"brood"
)

func frame(kind byte, payload string) string {
	return string(binary.BigEndian.AppendUint32([]byte{kind}, uint32(len(payload)))) + payload
}

var started = frame(0, `{"sandbox": {"id": "s"}, "command": 9}`)

// scripted gives the answers in turn, and reports the requests.
func scripted(t *testing.T, answers ...string) (*brood.Client, chan *http.Request) {
	socket := filepath.Join(t.TempDir(), "s")
	listener := must(net.Listen("unix", socket))(t)
	requests, script := make(chan *http.Request, 100), make(chan string, len(answers))
	for _, answer := range answers {
		script <- answer
	}
	close(script)
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requests <- r
		io.WriteString(w, <-script)
	})}
	go server.Serve(listener)
	t.Cleanup(func() { server.Close() })
	return must(brood.New(brood.Config{Socket: socket, APIKey: "secret"}))(t), requests
}

func TestHalfAFrameIsAskedForAgain(t *testing.T) {
	c, requests := scripted(t,
		started+frame(1, "ab")+frame(77, "unknown")+frame(2, "c")+frame(1, "def")[:6],
		started+frame(1, "def")+frame(3, `{"code": 2}`))
	var stdout strings.Builder
	equal(t, must(c.ExecStream(t.Context(), "s", shell(""), brood.Streams{Stdout: &stdout}))(t).Code, 2)
	equal(t, stdout.String(), "abdef")
	equal(t, (<-requests).Header.Get("Authorization"), "")
	equal(t, (<-requests).RequestURI, "/v1/sandboxes/s/commands/9/output?offset=3")
}

func TestOnlyARunIsSentAgain(t *testing.T) {
	c, requests := scripted(t)
	_, err := c.ExecStream(t.Context(), "s", shell(""), brood.Streams{})
	fails(t, err, io.EOF)
	equal(t, len(requests), 1)

	c, requests = scripted(t)
	_, err = c.RunStream(t.Context(), brood.Run{}, brood.Streams{})
	fails(t, err, io.EOF)
	equal(t, len(requests), 6)
	key := (<-requests).Header.Get("Idempotency-Key")
	equal(t, key != "" && key == (<-requests).Header.Get("Idempotency-Key"), true)
}

func TestAHugeFrameIsRefused(t *testing.T) {
	c, _ := scripted(t, started+"\x01\xff\xff\xff\xff")
	_, err := c.ExecStream(t.Context(), "s", shell(""), brood.Streams{})
	equal(t, err.Error(), "brood: a frame has 4294967295 bytes, and the limit is 4194304")
}

func TestABuildThatBreaksOffIsAnError(t *testing.T) {
	c, _ := scripted(t, `{"event": "status", "text": "pulling"}`+"\n")
	var texts string
	var last error
	for event, err := range must(c.BuildTemplateStream(t.Context(), brood.BuildTemplate{}))(t) {
		texts, last = texts+event.Text, err
	}
	equal(t, texts, "pulling")
	fails(t, last, io.ErrUnexpectedEOF)
}

func TestAnIDStaysWithinItsSegment(t *testing.T) {
	c, requests := scripted(t)
	succeeds(t, c.DeleteCommand(t.Context(), "a/{b}?c", 1))
	equal(t, (<-requests).RequestURI, "/v1/sandboxes/a%2F%7Bb%7D%3Fc/commands/1")
}
