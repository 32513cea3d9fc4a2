//! The least client that both APIs need, so that it adds next to nothing to either's time.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

pub fn request(method: &str, path: &str, body: &Value) -> Vec<u8> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    format!("{method} {path} HTTP/1.1\r\nHost: bench\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

/// The body of a successful answer, and when its last byte came.
pub fn receive(mut socket: &UnixStream) -> Result<(Vec<u8>, Instant)> {
    let mut bytes = Vec::new();
    let mut chunk = [0; 4096];
    loop {
        let length = socket.read(&mut chunk)?;
        let arrival = Instant::now();
        ensure!(length > 0, "the connection closed before the answer");
        bytes.extend(&chunk[..length]);
        let Some(end) = bytes.windows(4).position(|it| it == b"\r\n\r\n") else { continue };
        let head = String::from_utf8_lossy(&bytes[..end]).to_ascii_lowercase();
        let body = &bytes[end + 4..];
        let length = head.lines().find_map(|line| line.strip_prefix("content-length:"));
        if body.len() >= length.map_or(Ok(0), |text| text.trim().parse())? {
            ensure!(head.starts_with("http/1.1 2"), "{}", String::from_utf8_lossy(body));
            return Ok((body.into(), arrival));
        }
    }
}

pub fn parse(body: &[u8]) -> Result<Value> {
    if body.is_empty() { Ok(Value::Null) } else { Ok(serde_json::from_slice(body)?) }
}

/// Also returns the milliseconds from the request's first byte to the answer's last.
pub fn call(mut socket: &UnixStream, method: &str, path: &str, body: &Value) -> Result<(Value, f64)> {
    let request = request(method, path, body);
    let began = Instant::now();
    socket.write_all(&request)?;
    let (body, arrival) = receive(socket).with_context(|| format!("{method} {path}"))?;
    Ok((parse(&body)?, milliseconds(began, arrival)))
}

pub fn milliseconds(from: Instant, to: Instant) -> f64 {
    (to - from).as_secs_f64() * 1000.0
}

pub fn milliseconds_since(moment: Instant) -> f64 {
    milliseconds(moment, Instant::now())
}
