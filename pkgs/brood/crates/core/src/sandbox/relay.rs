//! One connection to a published port, from its acceptance to its end.

use rustix::net::sockopt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, DuplexStream, copy, sink};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::SetOnce;
use tokio::time::sleep;

const BACKLOG: u32 = 1024;
/// How long a client gets to take the last bytes and hang up, once its server or the sandbox has gone.
const LINGER: Duration = Duration::from_secs(10);

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        // So that `::` and `0.0.0.0` can both be published.
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    // The connections of the port's last holder may still be closing.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Waits until a client has had its time to hang up, counting from `after`.
pub async fn linger(after: &SetOnce<()>) {
    after.wait().await;
    sleep(LINGER).await;
}

/// Copies both ways. Unlike `copy_bidirectional`, it delivers the answer of a server that closes before it has read
/// everything, and does not wait for ever on a client that never hangs up.
pub async fn relay(mut client: TcpStream, server: DuplexStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    // A client that vanishes in silence would otherwise keep its place for ever.
    sockopt::set_socket_keepalive(&client, true)?;
    sockopt::set_tcp_keepidle(&client, Duration::from_mins(1))?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let answered = SetOnce::new();
    let up = async {
        match copy(&mut from_client, &mut to_server).await {
            Ok(_) => to_server.shutdown().await,
            // Closing a socket with unread bytes resets it, and loses what it has yet to send.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                copy(&mut from_client, &mut sink()).await.map(drop)
            }
            Err(error) => Err(error),
        }
    };
    let down = async {
        copy(&mut from_server, &mut to_client).await?;
        let _ = answered.set(());
        to_client.shutdown().await
    };
    tokio::select! {
        outcome = futures_util::future::try_join(up, down) => outcome.map(drop),
        () = linger(&answered) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::AsyncReadExt;

    /// Returns the client's end and the server's, with a relay between them.
    async fn connected(listener: &TcpListener) -> (TcpStream, DuplexStream) {
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (ours, server) = tokio::io::duplex(1024);
        tokio::spawn(relay(listener.accept().await.unwrap().0, ours));
        (client, server)
    }

    async fn all(mut stream: impl AsyncReadExt + Unpin) -> String {
        let mut text = String::new();
        stream.read_to_string(&mut text).await.unwrap();
        text
    }

    #[tokio::test]
    async fn an_answer_follows_a_half_close() {
        let (mut client, mut server) = connected(&listen(([127, 0, 0, 1], 0).into()).unwrap()).await;
        client.write_all(b"question").await.unwrap();
        client.shutdown().await.unwrap();
        assert_eq!(all(&mut server).await, "question");
        server.write_all(b"answer").await.unwrap();
        drop(server);
        assert_eq!(all(client).await, "answer");
    }

    #[tokio::test]
    async fn an_early_answer_reaches_a_client_that_goes_on_sending() {
        let (mut client, mut server) = connected(&listen(([127, 0, 0, 1], 0).into()).unwrap()).await;
        server.write_all(b"too large").await.unwrap();
        drop(server);
        client.write_all(&vec![0; 32 << 20]).await.unwrap();
        assert_eq!(all(client).await, "too large");
    }

    #[tokio::test]
    async fn a_port_is_free_once_its_listener_has_gone_whatever_its_connections_do() {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let _open = connected(&listener).await;
        assert_eq!(listen(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        listen(address).unwrap();
    }
}
