//! An HTTP client whose calls block, and whose requests a test can leave under way or break off.

use super::tls;
use super::waiting::PATIENCE;
use brood_api::{Error, stream};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::LazyLock;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::either::Either;

/// It drives the connections of all tests' clients.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

#[track_caller]
fn wait_for<T>(future: impl Future<Output = T>) -> T {
    RUNTIME
        .block_on(async { tokio::time::timeout(PATIENCE, future).await })
        .expect("the daemon does not answer")
}

#[derive(Clone)]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
    Tls(SocketAddr),
}

#[derive(Clone)]
pub struct Client {
    address: Address,
    headers: HeaderMap,
}

impl Client {
    pub(super) fn new(address: Address) -> Self {
        Self { address, headers: HeaderMap::new() }.with_header("host", "brood")
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.insert(name, value.parse().unwrap());
        client
    }

    pub fn with_key(&self, secret: &str) -> Self {
        self.with_header("x-api-key", secret)
    }

    /// Sends a request such as `GET /v1/host`, and does not wait for its answer.
    pub fn begin_with_bytes(&self, route: &str, body: impl Into<Bytes>) -> Exchange {
        let (method, path) = route.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(path).body(Full::new(body.into())).unwrap();
        *request.headers_mut() = self.headers.clone();
        // The socket is only read, written and shut down, which works the same over TCP.
        let socket = match &self.address {
            Address::Unix(path) => UnixStream::connect(path).unwrap(),
            Address::Tcp(address) | Address::Tls(address) => {
                OwnedFd::from(TcpStream::connect(address).unwrap()).into()
            }
        };
        socket.set_nonblocking(true).unwrap();
        let copy = socket.try_clone().unwrap();
        let is_secure = matches!(self.address, Address::Tls(_));
        let response = RUNTIME.spawn(async move {
            let stream = tokio::net::UnixStream::from_std(copy).unwrap();
            let stream =
                if is_secure { Either::Left(tls::connect(stream).await) } else { Either::Right(stream) };
            let stream = TokioIo::new(stream);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            sender.send_request(request).await
        });
        Exchange { socket: Socket(socket), response }
    }

    /// A body of `null` is left out.
    pub fn begin(&self, route: &str, body: Value) -> Exchange {
        self.begin_with_bytes(route, if body.is_null() { String::new() } else { body.to_string() })
    }

    #[track_caller]
    pub fn send(&self, route: &str, body: Value) -> Answer {
        self.begin(route, body).answer()
    }

    #[track_caller]
    pub fn ask(&self, route: &str) -> Answer {
        self.send(route, Value::Null)
    }

    #[track_caller]
    pub fn send_bytes(&self, route: &str, body: impl Into<Bytes>) -> Answer {
        self.begin_with_bytes(route, body).answer()
    }
}

/// Dropping it hangs up.
struct Socket(UnixStream);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A request that is under way.
pub struct Exchange {
    socket: Socket,
    response: JoinHandle<hyper::Result<Response<Incoming>>>,
}

impl Exchange {
    pub fn is_over(&self) -> bool {
        self.response.is_finished()
    }

    /// Waits for the answer's head.
    #[track_caller]
    pub fn stream(self) -> Stream {
        let (head, body) = wait_for(self.response).unwrap().expect("the daemon hung up").into_parts();
        Stream {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
            unread: Vec::new(),
            _socket: self.socket,
        }
    }

    #[track_caller]
    pub fn answer(self) -> Answer {
        let mut stream = self.stream();
        while stream.read_more() {}
        Answer { status: stream.status, headers: stream.headers, body: stream.unread }
    }

    /// Hangs up, and returns once the daemon has dropped the request.
    #[track_caller]
    pub fn abandon(self) {
        self.socket.0.shutdown(Shutdown::Write).unwrap();
        assert!(wait_for(self.response).unwrap().is_err(), "the request was answered");
    }
}

/// An answer that is still arriving.
pub struct Stream {
    pub status: u16,
    headers: HeaderMap,
    body: Incoming,
    unread: Vec<u8>,
    _socket: Socket,
}

impl Stream {
    /// Returns false once the answer has ended or has broken off.
    #[track_caller]
    fn read_more(&mut self) -> bool {
        let Some(Ok(frame)) = wait_for(self.body.frame()) else { return false };
        self.unread.extend(frame.into_data().unwrap_or_default());
        true
    }

    /// Reads a line of JSON.
    #[track_caller]
    pub fn next_line<T: DeserializeOwned>(&mut self) -> T {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                return serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap();
            }
            assert!(self.read_more(), "the stream has ended");
        }
    }

    /// Reads the kind and the payload of a command's next frame, unless the stream ends first.
    #[track_caller]
    pub fn next_frame(&mut self) -> Option<(u8, String)> {
        loop {
            if let Some((kind, payload)) = stream::decode(&self.unread) {
                let text = String::from_utf8(payload.into()).unwrap();
                self.unread.drain(..stream::HEADER + text.len());
                return Some((kind, text));
            }
            if !self.read_more() {
                return None;
            }
        }
    }

    /// Reads a command's next piece of standard output.
    #[track_caller]
    pub fn next_output(&mut self) -> String {
        loop {
            match self.next_frame().expect("the stream has ended") {
                (stream::STARTED, _) => {}
                (stream::STDOUT, text) => return text.trim_end().into(),
                other => panic!("the command sent {other:?}"),
            }
        }
    }

    #[track_caller]
    pub fn next_event(&mut self, kind: &str) -> brood_api::Event {
        loop {
            let event: brood_api::Event = self.next_line();
            if event.kind == kind {
                return event;
            }
        }
    }
}

#[must_use]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn succeeds(&self) {
        assert!((200..300).contains(&self.status), "{} {}", self.status, self.text());
    }

    /// Returns the body of a success.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self) -> T {
        self.succeeds();
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Checks that it is an error whose message has this text, and returns the error.
    #[track_caller]
    pub fn fails_with(&self, text: &str) -> Error {
        assert!(self.status >= 400, "expected {text:?}, but got {} {}", self.status, self.text());
        let error: Error = serde_json::from_slice(&self.body).unwrap();
        assert!(error.message.contains(text), "expected {text:?} in {error:?}");
        error
    }
}
