//! A client's stream, whose encryption and system calls move to a bulk thread once it carries many bytes.
//!
//! HTTP stays on the core's thread, and from then on reads and writes two pipes in memory.

use brood_core::host::bulk::{BulkThread, Flow};
use brood_core::support::lock;
use futures_util::FutureExt;
use futures_util::task::AtomicWaker;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf, duplex};
use tokio_util::task::AbortOnDropHandle;

/// A pipe and a piece of output are lost when the daemon dies, so they count towards
/// [`brood_wire::command::RESUMABLE`].
const PIPE_BYTES: usize = 128 << 10;
const PIECE_BYTES: usize = 64 << 10;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// How far a flush waits for the bytes to get, once the stream has moved. A shutdown always waits for the socket.
#[derive(Clone, Copy, PartialEq)]
pub enum FlushTo {
    /// HTTP/1 takes a connection for idle after a flush, and may then drop it.
    Socket,
    /// HTTP/2 flushes after each frame, so the two threads would otherwise only take turns.
    Pipe,
}

pub struct Movable {
    stream: Box<dyn Stream>,
    flow: Flow,
    flush_to: FlushTo,
    has_moved: bool,
}

impl Movable {
    pub fn new(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        flow: Flow,
        flush_to: FlushTo,
    ) -> Self {
        Self { stream: Box::new(stream), flow, flush_to, has_moved: false }
    }

    /// Returns what to read and write now.
    fn stream(&mut self, context: &Context) -> Pin<&mut dyn Stream> {
        if !self.has_moved
            && let Some(thread) = self.flow.thread()
        {
            let client = std::mem::replace(&mut self.stream, Box::new(tokio::io::empty()));
            self.stream = Box::new(Pipes::new(client, thread, self.flush_to));
            self.has_moved = true;
            // The caller may be waiting on the old stream in the other direction, and must now ask the pipes.
            context.waker().wake_by_ref();
        }
        Pin::new(&mut *self.stream)
    }
}

impl AsyncRead for Movable {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(self.stream(context).poll_read(context, into))?;
        self.flow.count(into.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Movable {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.stream(context).poll_write_vectored(context, pieces))?;
        self.flow.count(written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}

/// Our ends of the pipes to a client's stream on a bulk thread. Dropping them closes that stream.
struct Pipes {
    input: DuplexStream,
    receiver: Copier,
    output: DuplexStream,
    sender: Copier,
    written: usize,
    progress: Arc<Progress>,
    flush_to: FlushTo,
}

/// The task that copies in one direction, until its outcome has been taken.
struct Copier(Option<AbortOnDropHandle<io::Result<()>>>);

#[derive(Default)]
struct Progress {
    /// How much of the output has reached the socket. It is `None` until all from before the move has.
    sent: Mutex<Option<usize>>,
    flusher: AtomicWaker,
}

impl Copier {
    fn poll_end(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let Some(task) = &mut self.0 else { return Poll::Ready(Ok(())) };
        let outcome = ready!(task.poll_unpin(context));
        self.0 = None;
        Poll::Ready(outcome?)
    }
}

impl Pipes {
    fn new(client: Box<dyn Stream>, thread: &BulkThread, flush_to: FlushTo) -> Self {
        let (from_client, to_client) = tokio::io::split(client);
        let (input, to_input) = duplex(PIPE_BYTES);
        let (output, from_output) = duplex(PIPE_BYTES);
        let progress = Arc::<Progress>::default();
        let receiver = Copier(Some(thread.spawn(receive(from_client, to_input))));
        let sender = Copier(Some(thread.spawn(send(from_output, to_client, progress.clone()))));
        Self { input, receiver, output, sender, written: 0, progress, flush_to }
    }
}

async fn receive(client: impl AsyncRead + Unpin, mut pipe: DuplexStream) -> io::Result<()> {
    let mut client = tokio::io::BufReader::with_capacity(PIECE_BYTES, client);
    tokio::io::copy_buf(&mut client, &mut pipe).await.map(drop)
}

async fn send(
    mut pipe: DuplexStream,
    mut client: impl AsyncWrite + Unpin,
    progress: Arc<Progress>,
) -> io::Result<()> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    let mut sent = 0;
    loop {
        client.flush().await?;
        *lock(&progress.sent) = Some(sent);
        progress.flusher.wake();
        piece.clear();
        if pipe.read_buf(&mut piece).await? == 0 {
            return client.shutdown().await;
        }
        client.write_all(&piece).await?;
        sent += piece.len();
    }
}

impl AsyncRead for Pipes {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let room = into.remaining();
        ready!(Pin::new(&mut self.input).poll_read(context, into))?;
        let has_ended = room > 0 && into.remaining() == room;
        // A stream that broke off must not look like one that ended.
        if has_ended { self.receiver.poll_end(context) } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for Pipes {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.output).poll_write_vectored(context, pieces))?;
        self.written += written;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if self.flush_to == FlushTo::Pipe {
            return Poll::Ready(Ok(()));
        }
        self.progress.flusher.register(context.waker());
        if *lock(&self.progress.sent) == Some(self.written) {
            return Poll::Ready(Ok(()));
        }
        self.sender.poll_end(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.output).poll_shutdown(context))?;
        self.sender.poll_end(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_core::host::bulk::BulkThreads;
    use tokio::net::{TcpListener, TcpStream};

    /// A stream that moves at its first use.
    fn heavy(stream: impl Stream, flush_to: FlushTo) -> Movable {
        let flow = BulkThreads::start(1).unwrap().new_flow();
        flow.count(1 << 30);
        Movable::new(stream, flow, flush_to)
    }

    async fn all(mut stream: impl AsyncRead + Unpin) -> Vec<u8> {
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).await.unwrap();
        bytes
    }

    #[tokio::test]
    async fn bytes_keep_their_order_across_the_move_and_each_direction_ends_by_itself() {
        let bytes = Vec::from_iter((0..1u32 << 20).flat_map(u32::to_le_bytes));
        let (client, server) = duplex(50_000);
        let mut server = Movable::new(server, BulkThreads::start(1).unwrap().new_flow(), FlushTo::Socket);
        let (from_server, mut to_server) = tokio::io::split(client);
        let ask = async {
            to_server.write_all(&bytes).await.unwrap();
            to_server.shutdown().await.unwrap();
        };
        let answer = async {
            let question = all(&mut server).await;
            server.write_all(&question).await.unwrap();
            server.shutdown().await.unwrap();
        };
        let (_, _, echo) = tokio::join!(ask, answer, all(from_server));
        assert!(echo == bytes);
        assert!(server.has_moved);
    }

    #[tokio::test]
    async fn nothing_is_lost_by_a_drop_after_a_flush_to_the_socket_or_a_shutdown() {
        for flush_to in [FlushTo::Socket, FlushTo::Pipe] {
            let (client, server) = duplex(100);
            let mut server = heavy(server, flush_to);
            server.write_all(&[7; 10_000]).await.unwrap();
            assert_eq!(server.flush().now_or_never().is_some(), flush_to == FlushTo::Pipe);
            let finish = async move {
                match flush_to {
                    FlushTo::Socket => server.flush().await.unwrap(),
                    FlushTo::Pipe => server.shutdown().await.unwrap(),
                }
            };
            assert_eq!(tokio::join!(finish, all(client)).1, [7; 10_000]);
        }
    }

    #[tokio::test]
    async fn a_drop_closes_the_stream_of_a_client_that_reads_nothing() {
        let (mut client, server) = duplex(100);
        let mut server = heavy(server, FlushTo::Socket);
        server.write_all(&[7; 10_000]).await.unwrap();
        drop(server);
        assert!(client.write_all(&vec![7; 1 << 20]).await.is_err());
    }

    #[tokio::test]
    async fn a_reset_is_an_error_in_both_directions() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut server = heavy(listener.accept().await.unwrap().0, FlushTo::Socket);
        rustix::net::sockopt::set_socket_linger(&client, Some(std::time::Duration::ZERO)).unwrap();
        drop(client);
        assert_eq!(server.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        server.write_all(b"late").await.unwrap();
        assert!(server.flush().await.is_err());
    }
}
