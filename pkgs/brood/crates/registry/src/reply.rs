//! An answer, read within bounds of size and time.

use crate::fault::{Fault, quote};
use crate::{diagnosis, urls};
use bytes::Bytes;
use reqwest::Response;
use serde_json::Value;
use std::time::{Duration, Instant, SystemTime};
use url::Url;

const MAX_HEAD: usize = 128 << 10;
const MAX_ERROR_BODY: usize = 16 << 10;
/// Less than this within the timeout is a stall.
const MIN_PROGRESS: usize = 16 << 10;
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Dropping a reply before the end of its body closes the connection.
pub struct Reply {
    /// Where the redirects ended.
    pub url: Url,
    response: Response,
    timeout: Duration,
    /// How long the bytes in `progress` were waited for.
    waited: Duration,
    /// How many bytes have come since the body last reached `MIN_PROGRESS`.
    progress: usize,
}

impl Reply {
    pub fn new(url: Url, response: Response, timeout: Duration) -> Result<Self, Fault> {
        // reqwest has no setting for this limit. By itself, it stops reading a head at about 400 KiB.
        let head: usize =
            response.headers().iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        if head > MAX_HEAD {
            let host = urls::authority(&url);
            return Err(Fault::Lasting(format!(
                "{host} does not answer as a registry: its headers are too long"
            )));
        }
        Ok(Self { url, response, timeout, waited: Duration::ZERO, progress: 0 })
    }

    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn headers(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.response.headers().get_all(name).iter().filter_map(|value| value.to_str().ok())
    }

    pub fn header(&self, name: &'static str) -> Option<&str> {
        self.headers(name).next()
    }

    fn host(&self) -> &str {
        urls::authority(&self.url)
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Fault> {
        let started = Instant::now();
        let data = match tokio::time::timeout(self.timeout, self.response.chunk()).await {
            Ok(Ok(Some(data))) => data,
            Ok(Ok(None)) => return Ok(None),
            Ok(Err(error)) => return Err(diagnosis::broken(&self.url, error)),
            Err(_) => return Err(diagnosis::silent(&self.url, self.timeout)),
        };
        // Only the time spent waiting counts, so a slow disk is not blamed on the registry.
        self.waited += started.elapsed();
        self.progress += data.len();
        // reqwest's `content_length` counts the bytes that are still to come.
        let is_complete = self.response.content_length() == Some(0);
        if self.progress >= MIN_PROGRESS {
            self.waited = Duration::ZERO;
            self.progress = 0;
        } else if self.waited > self.timeout && !is_complete {
            return Err(Fault::Lasting(format!(
                "{} stalled: it sent under 16 KiB in {:?}; try again, or raise pull_timeout",
                self.host(),
                self.timeout
            )));
        }
        Ok(Some(data))
    }

    pub async fn body(&mut self, limit: usize) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                return Err(Fault::Lasting(format!("{} sent too long an answer", self.host())));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// What an answer other than success means. `login` is the host that credentials are for.
    pub async fn refusal(mut self, what: &str, login: &str, secrets: Vec<String>) -> Fault {
        let said = self.message(secrets).await.map(|text| format!(" ({text})")).unwrap_or_default();
        let host = self.host();
        let status = self.response.status();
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

    /// Finds what the body says went wrong, and hides `secrets` and the URL's signature in it.
    async fn message(&mut self, mut secrets: Vec<String>) -> Option<String> {
        let body = self.body(MAX_ERROR_BODY).await.ok()?;
        let query = self.url.query();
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
