//! Verified downloads from the first source that serves them, with retries.

use crate::access::Access;
use crate::client::Client;
use crate::fault::Fault;
use crate::manifest::{self, Descriptor, MAX_JSON};
use crate::scratch::Scratch;
use crate::source::Source;
use brood_api::name::{Name, is_digest};
use brood_api::{BuildEvent, Pull};
use reqwest::header::{ACCEPT, RANGE};
use std::path::Path;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

const RETRIES: u32 = 3;
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const REPORT_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Manifest,
    Config,
    Layer,
}

pub struct Wanted<'a> {
    pub kind: Kind,
    /// A digest, or a manifest's tag.
    pub reference: &'a str,
    pub size: Option<u64>,
}

impl<'a> Wanted<'a> {
    pub fn new(kind: Kind, descriptor: &'a Descriptor) -> Self {
        Self { kind, reference: &descriptor.digest, size: Some(descriptor.size) }
    }
}

pub struct Session<'a> {
    client: Client<'a>,
    scratch: &'a Path,
    sources: Vec<Source>,
    /// How many of the sources have been passed over.
    passed: AtomicUsize,
}

impl<'a> Session<'a> {
    pub fn new(name: &Name, client: Client<'a>, scratch: &'a Path) -> Self {
        Self { sources: Source::all(name, &client.access), client, scratch, passed: 0.into() }
    }

    pub fn access(&self) -> &Access<'a> {
        &self.client.access
    }

    pub fn check_online(&self) -> Result<(), Fault> {
        if self.access().pull == Pull::Never {
            return Err(Fault::Lasting("it is not in the host's cache, and pull is set to never".into()));
        }
        Ok(())
    }

    pub async fn download(&self, wanted: &Wanted<'_>) -> Result<Scratch, Fault> {
        self.check_online()?;
        let mut fault = Fault::Lasting("its registry has mirrors_only, but no mirrors".into());
        for place in self.passed.load(Relaxed)..self.sources.len() {
            let source = &self.sources[place];
            fault = match self.persist(source, wanted).await {
                Err(fault) if !matches!(fault, Fault::Local(_)) => fault,
                other => return other,
            };
            if place + 1 < self.sources.len() && self.passed.fetch_max(place + 1, Relaxed) <= place {
                self.status(format!("passing over the mirror {}: {fault}", source.host));
            }
        }
        Err(fault)
    }

    async fn persist(&self, source: &Source, wanted: &Wanted<'_>) -> Result<Scratch, Fault> {
        let mut file = Scratch::new(self.scratch);
        let mut retries = 0;
        loop {
            match self.attempt(source, wanted, &mut file).await {
                Err(Fault::Passing(why, _)) if retries == RETRIES => {
                    return Err(Fault::Lasting(format!("{why}, after {RETRIES} retries; try again later")));
                }
                Err(Fault::Passing(why, wait)) => {
                    let wait = wait.unwrap_or(FIRST_BACK_OFF * (1 << retries));
                    self.status(format!("{why}; waiting {wait:.0?} to retry"));
                    tokio::time::sleep(wait).await;
                    retries += 1;
                }
                other => return other.map(|()| file),
            }
        }
    }

    async fn attempt(&self, source: &Source, wanted: &Wanted<'_>, file: &mut Scratch) -> Result<(), Fault> {
        let Wanted { kind, reference, size } = *wanted;
        let (folder, noun, accept) = match kind {
            Kind::Manifest => ("manifests", "manifest", manifest::ACCEPT),
            Kind::Config => ("blobs", "configuration", "*/*"),
            Kind::Layer => ("blobs", "layer", "*/*"),
        };
        let what = format!("the {noun} {reference}");
        let wrong = |how: &str| Fault::Lasting(format!("{what} from {} {how}", source.host));
        let limit = size.unwrap_or(MAX_JSON);
        let mut headers = vec![(ACCEPT, accept.to_owned())];
        if kind == Kind::Layer && (1..limit).contains(&file.len) {
            headers.push((RANGE, format!("bytes={}-", file.len)));
        }
        let mut reply = source.get(&self.client, &format!("{folder}/{reference}"), &what, headers).await?;
        if kind == Kind::Manifest && reply.header("content-type").is_some_and(manifest::is_schema_1) {
            return Err(manifest::schema_1());
        }
        if reply.status() != 206 {
            file.clear();
        } else if !reply
            .header("content-range")
            .is_some_and(|it| it.starts_with(&format!("bytes {}-", file.len)))
        {
            file.clear();
            return Err(Fault::Passing(format!("{} sent the wrong part of {what}", source.host), None));
        }

        let mut report_at = Instant::now() + REPORT_EVERY;
        let mut reported = file.len;
        loop {
            let mut next = pin!(reply.chunk());
            // Bytes that came before a pause are reported without waiting for more.
            let has_news = kind == Kind::Layer && reported < file.len && file.len < limit;
            let chunk = tokio::select! {
                biased;
                () = sleep_until(report_at), if has_news => {
                    self.progress(reference, file.len, limit);
                    report_at = Instant::now() + REPORT_EVERY;
                    reported = file.len;
                    next.await
                }
                chunk = &mut next => chunk,
            };
            let Some(chunk) = chunk? else { break };
            if file.len + chunk.len() as u64 > limit {
                return Err(wrong(&match size {
                    Some(size) => format!("does not match its digest: it is over its size of {size} bytes"),
                    None => "is over the limit of 4 MiB".into(),
                }));
            }
            file.write(&chunk).await?;
        }
        // Without a length or chunks, a broken connection looks like the end.
        let is_framed = reply.header("content-length").or(reply.header("transfer-encoding")).is_some();
        if !is_framed && size.is_some_and(|size| file.len < size) {
            return Err(Fault::Passing(format!("the connection to {} broke", source.host), None));
        }
        let claims = [Some(reference), reply.header("docker-content-digest")];
        let expected = claims.into_iter().flatten().find(|claim| is_digest(claim));
        let digest = file.digest().await?;
        if expected.is_some_and(|expected| expected != digest) {
            return Err(wrong("does not match its digest; the copy there is damaged"));
        }
        if size.is_some_and(|size| size != file.len) {
            return Err(wrong("does not match its size; push the image again"));
        }
        Ok(())
    }

    pub fn progress(&self, digest: &str, bytes: u64, size: u64) {
        (self.access().report)(BuildEvent::Layer { digest: digest.into(), bytes, size });
    }

    pub fn status(&self, text: String) {
        (self.access().report)(BuildEvent::Status { text });
    }
}
