package brood

import (
	"bytes"
	"context"
	"fmt"
	"io"
)

const (
	readSize = 64 << 10
	// The most that one request carries.
	batchSize = 1 << 20
	// A daemon that dies may take with it 256 KiB that it has acknowledged.
	keptSize = 1 << 20
)

// input is standard input on its way to a command. It goes in batches, since the answer to each says how much
// can be forgotten, whatever the network and its proxies hold.
type input struct {
	chunks chan []byte
	// Set before chunks is closed.
	failure error
	// What may have to be sent again, and the offset of its first byte.
	kept  []byte
	start int64
	ended bool
}

func readAhead(ctx context.Context, source io.Reader) *input {
	in := &input{chunks: make(chan []byte, batchSize/readSize)}
	go func() {
		buffer := make([]byte, readSize)
		for ctx.Err() == nil {
			n, err := source.Read(buffer)
			if n > 0 {
				select {
				case in.chunks <- bytes.Clone(buffer[:n]):
				case <-ctx.Done():
				}
			}
			if err != nil {
				in.failure = err
				close(in.chunks)
				return
			}
		}
	}()
	return in
}

// gather waits for input, and takes with it what else is ready.
func (in *input) gather(ctx context.Context) {
	for range batchSize / readSize {
		select {
		case chunk, ok := <-in.chunks:
			in.kept, in.ended = append(in.kept, chunk...), !ok
			if len(in.chunks) == 0 {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

// feed sends from where the daemon says that the command is. It returns only the failures that the output stream
// will not show.
func (in *input) feed(ctx context.Context, c *Client, started Started) error {
	offset, hangUps := started.StdinOffset, 0
	if end := in.start + int64(len(in.kept)); offset < in.start || offset > end {
		return fmt.Errorf("brood: cannot resume standard input at byte %d, with %d to %d at hand", offset, in.start, end)
	}
	for {
		if !in.ended && offset == in.start+int64(len(in.kept)) {
			in.gather(ctx)
		}
		if in.ended && in.failure != io.EOF {
			return fmt.Errorf("brood: cannot read standard input: %w", in.failure)
		}
		batch := in.kept[offset-in.start:]
		params := StdinParams{Offset: new(offset), Close: new(in.ended)}
		err := c.Stdin(ctx, started.Sandbox.ID, started.Command, params, bytes.NewReader(batch))
		switch {
		case ctx.Err() != nil || CodeOf(err) != "":
			// The command has ended or the daemon is going, and the output stream will say which.
			return nil
		case err != nil:
			// The offset makes it safe to send again.
			if hangUps++; hangUps > maxHangUps {
				return fmt.Errorf("brood: cannot send standard input: %w", err)
			}
		case in.ended:
			return nil
		default:
			offset, hangUps = offset+int64(len(batch)), 0
			old := max(0, len(in.kept)-keptSize)
			in.kept, in.start = in.kept[old:], in.start+int64(old)
		}
	}
}
