//! One HTTP exchange with its redirects, bounded in size and in time.

use crate::Access;
use crate::connect::connect;
use crate::fault::{Fault, quote};
use crate::url::Url;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper::header::{self, HeaderName};
use hyper::{Method, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use std::time::{Duration, Instant, SystemTime};
use tokio::task::JoinSet;
use tokio::time::timeout;

const MAX_REDIRECTS: usize = 5;
const MAX_HEAD: usize = 128 << 10;
const MAX_ERROR_BODY: usize = 16 << 10;
/// Less than this within the timeout is a stall.
const MIN_PROGRESS: usize = 16 << 10;
const MAX_WAIT: Duration = Duration::from_secs(60);

pub struct Request<'a> {
    pub url: Url,
    pub headers: Vec<(HeaderName, String)>,
    /// Sent only to the origin of `url`.
    pub authorization: Option<&'a str>,
    /// Makes it a POST. It holds a secret, so it follows no redirect to another origin.
    pub form: Option<String>,
    /// The origin of the mirror that is being asked.
    pub mirror: Option<&'a Url>,
}

pub struct Reply {
    /// Where the redirects ended.
    pub url: Url,
    response: Response<Incoming>,
    timeout: Duration,
    waited: Duration,
    progress: usize,
    /// Closes the connection when dropped.
    _connection: JoinSet<hyper::Result<()>>,
}

impl Request<'_> {
    pub async fn send(&self, access: &Access<'_>) -> Result<Reply, Fault> {
        let mut url = self.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let reply = match self.exchange(access, url.clone()).await {
                Err(Fault::Unreachable(why)) if !url.same_origin(&self.url) => Err(Fault::Lasting(why)),
                other => other,
            }?;
            if ![301, 302, 303, 307, 308].contains(&reply.status()) {
                return Ok(reply);
            }
            let next = reply.header("location").and_then(|location| url.join(location));
            url = next.filter(|next| self.form.is_none() || next.same_origin(&url)).ok_or_else(|| {
                Fault::Lasting(format!("{} sent a redirect that cannot be followed", url.authority()))
            })?;
        }
        Err(Fault::Lasting(format!("{} redirects more than {MAX_REDIRECTS} times", self.url.authority())))
    }

    async fn exchange(&self, access: &Access<'_>, url: Url) -> Result<Reply, Fault> {
        let mut request = hyper::Request::builder()
            .method(if self.form.is_some() { Method::POST } else { Method::GET })
            .uri(&url.target)
            .header(header::HOST, url.authority())
            .header(header::USER_AGENT, concat!("brood/", env!("CARGO_PKG_VERSION")));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        if let Some(value) = self.authorization.filter(|_| url.same_origin(&self.url)) {
            request = request.header(header::AUTHORIZATION, value);
        }
        let request = request.body(Full::new(Bytes::from(self.form.clone().unwrap_or_default())));
        let request = request
            .map_err(|_| Fault::Lasting(format!("the token or URL for {} is malformed", url.authority())))?;

        let stream =
            connect(access, &url, self.mirror.is_some_and(|mirror| mirror.same_origin(&url))).await?;
        let handshake = http1::Builder::new().max_buf_size(MAX_HEAD).handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(|error| broken(&url, &error))?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        let response = timeout(access.timeout, sender.send_request(request)).await;
        let response =
            response.map_err(|_| silent(&url, access.timeout))?.map_err(|error| broken(&url, &error))?;
        Ok(Reply {
            url,
            response,
            timeout: access.timeout,
            waited: Duration::ZERO,
            progress: 0,
            _connection: task,
        })
    }
}

fn silent(url: &Url, limit: Duration) -> Fault {
    Fault::Lasting(format!(
        "{} sent nothing for {limit:?}; try again, or raise pull_timeout",
        url.authority()
    ))
}

fn broken(url: &Url, error: &hyper::Error) -> Fault {
    if error.is_parse() {
        return Fault::Lasting(format!("{} does not answer as a registry: {error}", url.authority()));
    }
    Fault::Passing(format!("the connection to {} broke: {error}", url.authority()), None)
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn headers(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.response.headers().get_all(name).iter().filter_map(|value| value.to_str().ok())
    }

    pub fn header(&self, name: &'static str) -> Option<&str> {
        self.headers(name).next()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        let started = Instant::now();
        let frame = timeout(self.timeout, self.response.body_mut().frame()).await;
        let Some(frame) = frame.map_err(|_| silent(&self.url, self.timeout))? else { return Ok(None) };
        let data = frame.map_err(|error| broken(&self.url, &error))?.into_data().unwrap_or_default();
        // Only the time spent waiting counts, so a slow disk is not blamed on the registry.
        self.waited += started.elapsed();
        self.progress += data.len();
        if self.progress >= MIN_PROGRESS {
            (self.waited, self.progress) = (Duration::ZERO, 0);
        } else if self.waited > self.timeout && !self.response.body().is_end_stream() {
            return Err(Fault::Lasting(format!(
                "{} stalled: it sent under 16 KiB in {:?}; try again, or raise pull_timeout",
                self.url.authority(),
                self.timeout
            )));
        }
        Ok(Some(data))
    }

    pub async fn body(&mut self, limit: usize) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                return Err(Fault::Lasting(format!("{} sent too long an answer", self.url.authority())));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// What an answer other than success means. `login` is the host that credentials are for.
    pub async fn refusal(mut self, what: &str, login: &str, secrets: Vec<String>) -> Fault {
        let (host, status) = (self.url.authority(), self.response.status());
        let said = self.message(secrets).await.map(|text| format!(" ({text})")).unwrap_or_default();
        let answered = format!("{host} answered {status}{said}");
        match (status.as_u16(), self.retry_after()) {
            (401 | 403, _) => Fault::Lasting(format!(
                "unauthorized: {answered}; check the name, or run `docker login {login}`"
            )),
            (404, _) => {
                Fault::Lasting(format!("{what} was not found at {host}{said}; check the name and tag"))
            }
            (429 | 503, Some(wait)) if wait > MAX_WAIT => Fault::Lasting(format!(
                "{answered} and asks to wait {}s; try again then, or use a mirror",
                wait.as_secs()
            )),
            (429 | 503, wait) => Fault::Passing(answered, wait),
            (500.., _) => Fault::Passing(answered, None),
            _ => Fault::Lasting(answered),
        }
    }

    fn retry_after(&self) -> Option<Duration> {
        let text = self.header("retry-after")?.trim();
        if let Ok(seconds) = text.parse() {
            return Some(Duration::from_secs(seconds));
        }
        // The registry's own clock says best how far off its date is.
        let now = self.header("date").and_then(|date| httpdate::parse_http_date(date).ok());
        let then = httpdate::parse_http_date(text).ok()?;
        Some(then.duration_since(now.unwrap_or_else(SystemTime::now)).unwrap_or_default())
    }

    async fn message(&mut self, mut secrets: Vec<String>) -> Option<String> {
        let body = self.body(MAX_ERROR_BODY).await.ok()?;
        let query = self.url.target.split_once('?').map(|(_, query)| query);
        let text = match serde_json::from_slice::<Value>(&body) {
            Ok(json) => {
                let places =
                    ["/errors/0/message", "/errors/0/code", "/details", "/error_description", "/error"];
                places.iter().find_map(|place| json.pointer(place)?.as_str())?.to_owned()
            }
            // Blob stores repeat the signature in their error pages.
            Err(_) if query.is_some() || body.trim_ascii().starts_with(b"<") => return None,
            Err(_) => String::from_utf8(body).ok()?,
        };
        let values = query.into_iter().flat_map(|query| query.split(['&', '=']));
        secrets.extend(query.into_iter().chain(values.filter(|value| value.len() >= 16)).map(String::from));
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let hide = |text: String, secret: &String| text.replace(secret, "*");
        Some(quote(&secrets.iter().fold(text, hide))).filter(|text| !text.is_empty())
    }
}
