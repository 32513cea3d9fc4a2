//! Connections to the daemon, here or elsewhere.

use super::duplex::Duplex;
use super::remote::Remote;
use anyhow::{Result, anyhow};
use hyper::{Request, header::HOST, http::request};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;

pub enum Endpoint {
    Local(PathBuf),
    Remote(Remote),
}

impl Endpoint {
    pub fn request(&self, path: &str) -> request::Builder {
        match self {
            Self::Local(_) => Request::builder().uri(path).header(HOST, "brood"),
            Self::Remote(remote) => remote.request(path),
        }
    }

    pub async fn connect(&self) -> Result<Box<dyn Duplex>> {
        let socket = match self {
            Self::Local(socket) => socket,
            Self::Remote(remote) => return remote.connect().await,
        };
        let stream = UnixStream::connect(socket).await.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => {
                    "you must be root or in the socket's group, which by default is brood"
                }
                _ => "is brood.socket started?",
            };
            anyhow!("cannot reach the daemon at {}: {error}; {advice}", socket.display())
        })?;
        Ok(Box::new(stream))
    }
}

/// A connection that goes on reading after its peer has stopped. A daemon that refuses an upload answers
/// and closes, and hyper would report the failed write in place of that answer.
pub struct Listening(pub Box<dyn Duplex>);

/// The same close makes the connection readable, so the request still ends: with the answer, or without.
fn stall_if_closed<T>(written: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
    match written {
        Poll::Ready(Err(error))
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Poll::Pending
        }
        written => written,
    }
}

impl AsyncRead for Listening {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Listening {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        stall_if_closed(Pin::new(&mut self.0).poll_write(context, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        stall_if_closed(Pin::new(&mut self.0).poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
