//! A registry on loopback that has one image, and records what it is asked.

use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

pub const LAYER: &str = "the bytes of a layer";
pub const CONFIG: &str = r#"{"os":"linux","architecture":"amd64"}"#;
/// An answer that ends in this leaves the connection open, with nothing more to come.
pub const HANG: &str = "<hang>";
/// An answer that ends in this closes the connection.
pub const CLOSE: &str = "<close>";
/// The mock waits for `PAUSE_TIME` wherever an answer has this.
pub const PAUSE: &str = "<pause>";
const PAUSE_TIME: Duration = Duration::from_millis(100);

pub fn digest(text: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(text)))
}

pub fn descriptor(text: &str, architecture: &str) -> Value {
    let platform = json!({"os": "linux", "architecture": architecture});
    json!({"digest": digest(text), "size": text.len(), "platform": platform})
}

pub fn manifest() -> String {
    json!({"config": descriptor(CONFIG, ""), "layers": [descriptor(LAYER, "")]}).to_string()
}

pub fn answer(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

fn usual(request: &str) -> String {
    if request.contains("/manifests/latest") {
        let index = json!({"manifests": [descriptor("other", "arm64"), descriptor(&manifest(), "amd64")]});
        return answer(200, "", &index.to_string());
    }
    let found =
        [manifest(), CONFIG.into(), LAYER.into()].into_iter().find(|it| request.contains(&digest(it)));
    found.map_or_else(|| answer(404, "", ""), |body| answer(200, "", &body))
}

pub fn is_for_layer(request: &str) -> bool {
    request.contains(&digest(LAYER))
}

pub fn redirect(location: &str) -> String {
    answer(307, &format!("location: {location}\r\n"), "")
}

/// Sends the client to the token service at `host`.
pub fn challenge(host: &str) -> String {
    let header = format!("www-authenticate: Bearer realm=\"http://{host}/token\",service=\"a,b\"\r\n");
    answer(401, &header, "")
}

/// Is given the mock's address and the request, and may answer in place of a plain registry.
type Special = Box<dyn Fn(&str, &str) -> Option<String> + Send + Sync>;

pub struct Mock {
    /// The `HOST:PORT` by which it is pulled from.
    pub host: String,
    pub port: u16,
    /// Its certificate in PEM form, if it speaks TLS.
    pub certificate: String,
    server: Arc<Server>,
}

impl Mock {
    pub async fn plain() -> Self {
        Self::new(|_, _| None).await
    }

    pub async fn new(special: impl Fn(&str, &str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self::start(Box::new(special), None).await
    }

    /// Speaks TLS as `registry.test`, with a certificate that it has signed itself.
    pub async fn secure(special: impl Fn(&str, &str) -> Option<String> + Send + Sync + 'static) -> Self {
        let identity = rcgen::generate_simple_self_signed(["registry.test".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        #[allow(deprecated, reason = "ring is what the client uses")]
        let provider = rustls::crypto::ring::default_provider();
        let config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        let mock = Self::start(Box::new(special), Some(Arc::new(config).into())).await;
        Self { certificate: identity.cert.pem(), ..mock.named("registry.test") }
    }

    async fn start(special: Special, tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = Arc::new(Server {
            host: address.to_string(),
            special,
            tls,
            requests: Mutex::default(),
            connections: AtomicUsize::default(),
            open: AtomicUsize::default(),
        });
        tokio::spawn(server.clone().listen(listener));
        Self { host: address.to_string(), port: address.port(), certificate: String::new(), server }
    }

    pub fn named(self, name: &str) -> Self {
        Self { host: format!("{name}:{}", self.port), ..self }
    }

    /// Counts the requests that contain `text`.
    pub fn count(&self, text: &str) -> usize {
        self.server.requests.lock().unwrap().iter().filter(|request| request.contains(text)).count()
    }

    /// Counts the connections that it has ever accepted.
    pub fn connections(&self) -> usize {
        self.server.connections.load(Relaxed)
    }

    /// Waits until no more than `most` connections are open.
    pub async fn wait_for_open_connections(&self, most: usize) {
        let closed = async {
            while self.server.open.load(Relaxed) > most {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), closed).await.expect("a connection stayed open");
    }
}

struct Server {
    host: String,
    special: Special,
    tls: Option<TlsAcceptor>,
    requests: Mutex<Vec<String>>,
    connections: AtomicUsize,
    open: AtomicUsize,
}

impl Server {
    async fn listen(self: Arc<Self>, listener: TcpListener) {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            self.connections.fetch_add(1, Relaxed);
            self.open.fetch_add(1, Relaxed);
            let server = self.clone();
            tokio::spawn(async move {
                // Many tests make the client hang up.
                let _ = server.greet(stream).await;
                server.open.fetch_sub(1, Relaxed);
            });
        }
    }

    async fn greet(&self, stream: TcpStream) -> io::Result<()> {
        if let Some(tls) = &self.tls {
            return self.serve(tls.accept(stream).await?).await;
        }
        let mut first = [0];
        stream.peek(&mut first).await?;
        // A TLS handshake is hung up on.
        if first[0].is_ascii_uppercase() { self.serve(stream).await } else { Ok(()) }
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let request = read_request(&mut stream).await?;
            let reply = (self.special)(&self.host, &request).unwrap_or_else(|| usual(&request));
            self.requests.lock().unwrap().push(request);
            for (place, part) in reply.trim_end_matches(HANG).trim_end_matches(CLOSE).split(PAUSE).enumerate()
            {
                if place > 0 {
                    tokio::time::sleep(PAUSE_TIME).await;
                }
                stream.write_all(part.as_bytes()).await?;
                stream.flush().await?;
            }
            if reply.ends_with(CLOSE) {
                return Ok(());
            }
        }
    }
}

/// Reads a request's head and its body.
pub async fn read_request(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        if stream.read_line(&mut request).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream.take(length.unwrap_or(0)).read_to_string(&mut request).await?;
    Ok(request)
}
