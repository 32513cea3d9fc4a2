package brood

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"iter"
)

// maxRecord bounds a frame, a line or an error. It is twice the largest message inside the daemon.
const maxRecord = 4 << 20

// lines asks at once, so that the caller knows from when on it misses nothing. The connection closes when the loop or
// the context ends. These streams have no end of their own, so the loop's last value is always an error.
func lines[T any](ctx context.Context, c *Client, r request) (iter.Seq2[T, error], error) {
	body, err := open(ctx, c, r)
	if err != nil {
		return nil, err
	}
	return func(yield func(T, error) bool) {
		defer body.Close()
		scanner := bufio.NewScanner(body)
		scanner.Buffer(nil, maxRecord)
		var err error
		for scanner.Scan() {
			var line T
			if err = json.Unmarshal(scanner.Bytes(), &line); err != nil {
				break
			}
			if !yield(line, nil) {
				return
			}
		}
		var none T
		yield(none, fmt.Errorf("brood: %s %s ended: %w", r.method, r.path, cmp.Or(ctx.Err(), scanner.Err(), err, io.ErrUnexpectedEOF)))
	}, nil
}

// BuildTemplateStream builds a template and yields its progress. The last value is the event "built", or an error.
// Leaving the loop sooner cancels the build.
func (c *Client) BuildTemplateStream(ctx context.Context, build BuildTemplate) (iter.Seq2[BuildEvent, error], error) {
	events, err := lines[BuildEvent](ctx, c, request{method: "POST", path: "/v1/templates", accept: "application/x-ndjson", json: build})
	if err != nil {
		return nil, err
	}
	return func(yield func(BuildEvent, error) bool) {
		for event, err := range events {
			if event.Event == BuildEventEventFailed {
				err = &event.Error
			}
			if !yield(event, err) || err != nil || event.Event == BuildEventEventBuilt {
				return
			}
		}
	}, nil
}
