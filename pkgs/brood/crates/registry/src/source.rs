//! A registry or one of its mirrors, with what a pull has learned about reaching it.

use crate::access::Access;
use crate::auth::{self, Challenge, Login};
use crate::client::Client;
use crate::fault::Fault;
use crate::reply::Reply;
use crate::request::Request;
use crate::urls;
use brood_api::name::{DOCKER_HUB, Name};
use reqwest::header::HeaderName;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tokio::sync::Mutex;
use url::Url;

pub struct Source {
    pub host: String,
    repository: String,
    is_mirror: bool,
    plain: AtomicBool,
    /// Whether it has answered, after which its scheme stays.
    settled: AtomicBool,
    authorization: Mutex<Option<String>>,
}

impl Source {
    /// In the order in which they are tried.
    pub fn all(name: &Name, access: &Access) -> Vec<Self> {
        let source = |place: &str, is_mirror| {
            let path = format!("{place}/{}", name.repository);
            let (host, repository) = path.split_once('/').unwrap_or_default();
            Self {
                host: host.into(),
                repository: repository.into(),
                is_mirror,
                plain: access.registries.get(host).is_some_and(|table| table.insecure).into(),
                settled: false.into(),
                authorization: Mutex::default(),
            }
        };
        let table = access.registries.get(&name.registry);
        let mirrors = table.iter().flat_map(|table| &table.mirrors).map(|mirror| source(mirror, true));
        let itself = (!table.is_some_and(|table| table.mirrors_only)).then(|| source(&name.registry, false));
        mirrors.chain(itself).collect()
    }

    /// A successful answer for `path`, which is below the repository.
    pub async fn get(
        &self,
        client: &Client<'_>,
        path: &str,
        what: &str,
        headers: Vec<(HeaderName, String)>,
    ) -> Result<Reply, Fault> {
        let mut authorization = self.authorization.lock().await.clone();
        let credential = client.access.credentials.get(&self.host);
        let mut challenged = false;
        loop {
            let url = self.url(path)?;
            let mirror = self.is_mirror.then_some(&url);
            let request = Request {
                url: url.clone(),
                headers: headers.clone(),
                authorization: authorization.as_deref(),
                form: None,
                mirror,
            };
            let reply = match request.send(client).await {
                Err(Fault::Unreachable(_)) if self.may_fall_back_to_plain_http(&url) => {
                    self.plain.store(true, Relaxed);
                    continue;
                }
                other => other?,
            };
            self.settled.store(true, Relaxed);
            if [200, 206].contains(&reply.status()) {
                return Ok(reply);
            }
            // A challenge from where a redirect led would send the credentials to a stranger.
            let is_challenge = reply.status() == 401 && !challenged && urls::same_origin(&reply.url, &url);
            if let Some(challenge) = Challenge::of(&reply).filter(|_| is_challenge) {
                challenged = true;
                let mut current = self.authorization.lock().await;
                // Another layer's download may have renewed it meanwhile.
                if *current == authorization {
                    let login = Login {
                        host: &self.host,
                        repository: &self.repository,
                        credential,
                        secure: urls::is_secure(&url),
                        mirror,
                    };
                    *current = login.answer(client, challenge).await?;
                }
                if current.is_some() {
                    authorization = current.clone();
                    continue;
                }
            }
            let mut secrets = auth::secrets(credential);
            secrets.extend(authorization.and_then(|value| Some(value.split_once(' ')?.1.to_owned())));
            return Err(reply.refusal(what, &self.host, secrets).await);
        }
    }

    fn may_fall_back_to_plain_http(&self, url: &Url) -> bool {
        urls::is_secure(url) && urls::is_loopback(url) && !self.settled.load(Relaxed)
    }

    fn url(&self, path: &str) -> Result<Url, Fault> {
        let scheme = if self.plain.load(Relaxed) { "http" } else { "https" };
        let host = if self.host == DOCKER_HUB { "registry-1.docker.io" } else { &self.host };
        urls::parse(&format!("{scheme}://{host}/v2/{}/{path}", self.repository))
            .ok_or_else(|| Fault::Lasting(format!("{host} is not a registry's HOST[:PORT]")))
    }
}
