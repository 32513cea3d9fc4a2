package brood

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
)

const streamType = "application/vnd.brood.stream"

const (
	frameStarted = iota
	frameStdout
	frameStderr
	frameExit
	frameError
)

// maxHangUps is how often in a row a request may break off. The daemon's socket holds a new request until the next
// daemon is up, so there is no need to wait in between.
const maxHangUps = 5

// Streams connects a command to the caller. Any field may be nil.
type Streams struct {
	// Stdin is read ahead of the command, and its end closes the command's. A Read that blocks may outlast the call.
	Stdin io.Reader
	// A slow writer slows the command. One that fails ends the call.
	Stdout, Stderr io.Writer
	// OnStart learns the sandbox and the command's number, before any output and again at each resumption.
	OnStart func(Started)
}

// RunStream creates a sandbox and runs a command in it, as [Client.ExecStream] does. The sandbox ends with the
// command, unless run.Keep is set.
func (c *Client) RunStream(ctx context.Context, run Run, streams Streams) (Exit, error) {
	if err := streams.prepare(&run.Command); err != nil {
		return Exit{}, err
	}
	header := fields{"Idempotency-Key": rand.Text()}
	return c.stream(ctx, request{method: "POST", path: "/v1/run", header: header, json: run}, true, streams)
}

// ExecStream runs a command to its end, across restarts of the daemon. A command that fails is no error: see the
// Exit. Cancelling the context kills the command.
func (c *Client) ExecStream(ctx context.Context, id string, command Command, streams Streams) (Exit, error) {
	if err := streams.prepare(&command); err != nil {
		return Exit{}, err
	}
	// An exec that was never answered may have started, and must not run twice.
	return c.stream(ctx, request{method: "POST", path: route("/v1/sandboxes/{id}/exec", id), json: command}, false, streams)
}

// Follow passes on a background command's output, from the oldest that is kept to its end. Leaving kills nothing.
func (c *Client) Follow(ctx context.Context, id string, command int64, streams Streams) (Exit, error) {
	if streams.Stdin != nil {
		// Resuming by offset is sound only for a command's sole writer.
		return Exit{}, errors.New("brood: Follow takes no Stdin; feed a background command with Client.Stdin")
	}
	return c.stream(ctx, output(id, command, 0), true, streams)
}

func (s Streams) prepare(command *Command) error {
	if command.Input != nil {
		return errors.New("brood: a streamed command takes no Input; give it as Streams.Stdin")
	}
	command.Stdin = s.Stdin != nil
	return nil
}

func output(id string, command, offset int64) request {
	path := route("/v1/sandboxes/{id}/commands/{command}/output", id, command)
	return request{method: "GET", path: path, query: fields{"offset": offset}}
}

// A session is one command, over however many connections it takes.
type session struct {
	Streams
	client   *Client
	input    *input
	started  *Started
	received int64
	hangUps  int
}

// hangUp is a failure that another connection may cure.
type hangUp struct{ error }

func (c *Client) stream(ctx context.Context, r request, repeatable bool, streams Streams) (Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	s := session{Streams: streams, client: c}
	if s.Stdin != nil {
		s.input = readAhead(ctx, s.Stdin)
	}
	for {
		exit, err := s.attend(ctx, r)
		if err != nil && ctx.Err() != nil {
			return Exit{}, ctx.Err()
		}
		broken, ok := err.(hangUp)
		if !ok {
			return exit, err
		}
		if s.hangUps++; s.hangUps > maxHangUps || (s.started == nil && !repeatable) {
			return Exit{}, fmt.Errorf("brood: no answer from the daemon about the command: %w", broken.error)
		}
		if s.started != nil {
			r = output(s.started.Sandbox.ID, s.started.Command, s.received)
		}
	}
}

// attend follows the command over one connection.
func (s *session) attend(ctx context.Context, r request) (exit Exit, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r.accept = streamType
	body, err := open(ctx, s.client, r)
	if CodeOf(err) != "" {
		return exit, err
	} else if err != nil {
		return exit, hangUp{err}
	}
	defer body.Close()

	frames := frameReader{source: bufio.NewReader(body)}
	kind, payload, err := frames.next()
	if err != nil {
		return exit, err
	}
	var started Started
	if kind != frameStarted || json.Unmarshal(payload, &started) != nil {
		return exit, errors.New("brood: the command's stream does not begin with Started")
	}
	s.started, s.received, s.hangUps = &started, started.OutputOffset, 0
	if s.OnStart != nil {
		s.OnStart(started)
	}
	if s.input != nil {
		fed := make(chan error, 1)
		go func() {
			err := s.input.feed(ctx, s.client, started)
			if err != nil {
				// The command would wait for the rest for ever.
				cancel()
			}
			fed <- err
		}()
		defer func() {
			cancel()
			if failure := <-fed; failure != nil && err != nil {
				err = failure
			}
		}()
	}
	return s.passOn(&frames)
}

func (s *session) passOn(frames *frameReader) (exit Exit, err error) {
	for {
		kind, payload, err := frames.next()
		if err != nil {
			return exit, err
		}
		switch kind {
		case frameStdout, frameStderr:
			writer := s.Stdout
			if kind == frameStderr {
				writer = s.Stderr
			}
			if writer != nil {
				if _, err := writer.Write(payload); err != nil {
					return exit, fmt.Errorf("brood: cannot pass on the command's output: %w", err)
				}
			}
			s.received += int64(len(payload))
		case frameExit:
			err := json.Unmarshal(payload, &exit)
			return exit, err
		case frameError:
			var failure Error
			if err := json.Unmarshal(payload, &failure); err != nil {
				return exit, err
			}
			return exit, &failure
		}
	}
}

type frameReader struct {
	source io.Reader
	buffer []byte
}

// next returns only whole frames. The payload is good until the next call.
func (f *frameReader) next() (kind byte, payload []byte, err error) {
	var header [5]byte
	if _, err := io.ReadFull(f.source, header[:]); err != nil {
		return 0, nil, hangUp{err}
	}
	length := binary.BigEndian.Uint32(header[1:])
	if length > maxRecord {
		return 0, nil, fmt.Errorf("brood: a frame has %d bytes, and the limit is %d", length, maxRecord)
	}
	f.buffer = slices.Grow(f.buffer[:0], int(length))[:length]
	if _, err := io.ReadFull(f.source, f.buffer); err != nil {
		return 0, nil, hangUp{err}
	}
	return header[0], f.buffer, nil
}
