package brood

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strings"
)

func (e *Error) Error() string { return fmt.Sprintf("brood: %s (%s)", e.Message, e.Code) }

// CodeOf returns the code of the [*Error] in err, or "" if it is not the API's.
func CodeOf(err error) ErrorCode {
	if refusal, ok := errors.AsType[*Error](err); ok {
		return refusal.Code
	}
	return ""
}

type request struct {
	method, path, accept string
	query, header        fields
	// The body is either json, or body with its contentType.
	json        any
	body        io.Reader
	contentType string
}

type fields map[string]any

// each skips those that are not set: nil pointers and empty strings.
func (f fields) each(set func(name, value string)) {
	for name, field := range f {
		if value := reflect.Indirect(reflect.ValueOf(field)); value.IsValid() {
			if text := fmt.Sprint(value); text != "" {
				set(name, text)
			}
		}
	}
}

// route puts the values in place of the pattern's {names}, in order.
func route(pattern string, values ...any) string {
	for _, value := range values {
		before, rest, _ := strings.Cut(pattern, "{")
		_, after, _ := strings.Cut(rest, "}")
		pattern = before + url.PathEscape(fmt.Sprint(value)) + after
	}
	return pattern
}

// open returns the body of a successful answer, unread.
func open(ctx context.Context, c *Client, r request) (io.ReadCloser, error) {
	if r.json != nil {
		text, err := json.Marshal(r.json)
		if err != nil {
			return nil, err
		}
		r.body, r.contentType = bytes.NewReader(text), "application/json"
	} else if _, ok := r.body.(io.Closer); ok {
		// net/http would close it, and it is the caller's.
		r.body = io.NopCloser(r.body)
	}
	outgoing, err := http.NewRequestWithContext(ctx, r.method, c.base+r.path, r.body)
	if err != nil {
		return nil, err
	}
	query := url.Values{}
	r.query.each(query.Set)
	outgoing.URL.RawQuery = query.Encode()
	r.header.each(outgoing.Header.Set)
	fields{"Accept": r.accept, "Content-Type": r.contentType}.each(outgoing.Header.Set)
	if c.key != "" {
		// Unlike X-API-Key, this does not follow a redirect to another host.
		outgoing.Header.Set("Authorization", "Bearer "+c.key)
	}
	sender := c.requests
	if r.header["Upgrade"] != nil {
		sender = c.upgrades
	}
	answer, err := sender.Do(outgoing)
	if err != nil {
		return nil, err
	}
	if answer.StatusCode < 300 {
		return answer.Body, nil
	}
	defer answer.Body.Close()
	var refusal Error
	if json.NewDecoder(io.LimitReader(answer.Body, maxRecord)).Decode(&refusal) != nil || refusal.Code == "" {
		return nil, fmt.Errorf("brood: %s %s: %s, and the answer is not the daemon's", r.method, r.path, answer.Status)
	}
	return nil, &refusal
}

func tell(ctx context.Context, c *Client, r request) error {
	body, err := open(ctx, c, r)
	if err != nil {
		return err
	}
	return body.Close()
}

func ask[T any](ctx context.Context, c *Client, r request) (result T, err error) {
	body, err := open(ctx, c, r)
	if err != nil {
		return result, err
	}
	defer body.Close()
	// To its end, so that the connection can be used again.
	text, err := io.ReadAll(body)
	if err == nil {
		err = json.Unmarshal(text, &result)
	}
	if err != nil {
		return result, fmt.Errorf("brood: cannot read the answer to %s %s: %w", r.method, r.path, err)
	}
	return result, nil
}
