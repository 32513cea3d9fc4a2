//! The file routes, and `brood file`.

use crate::arguments::{FileAction, FileOptions};
use crate::client::{Body, Client, Lines, read_from, sandbox_route, segment};
use crate::process::act_on_each;
use crate::show;
use anyhow::{Context, Result};
use brood_api::{FileEvent, FileInfo, MoveFile};
use http_body_util::BodyExt;
use hyper::{Method, body::Incoming};
use std::io;

/// One sandbox's files, as one user sees them.
pub struct Files<'a> {
    pub client: &'a Client,
    pub id: &'a str,
    pub user: Option<&'a str>,
}

impl Files<'_> {
    fn route(&self, operation: &str, path: &str) -> String {
        let user = self.user.map(|user| format!("&user={}", segment(user))).unwrap_or_default();
        format!("{}/files{operation}?path={}{user}", sandbox_route(self.id), segment(path))
    }

    pub async fn stat(&self, path: &str, follow: bool) -> Result<FileInfo> {
        self.client.get(&format!("{}&follow={follow}", self.route("/stat", path))).await
    }

    pub async fn read(&self, path: &str) -> Result<Incoming> {
        self.client.send(Method::GET, &self.route("", path), "*/*", Body::empty()).await
    }

    pub async fn write(&self, path: &str, mode: Option<u32>, content: Body) -> Result<()> {
        let mode = mode.map(|mode| format!("&mode={mode:o}")).unwrap_or_default();
        self.client.tell(Method::PUT, &(self.route("", path) + &mode), content).await
    }

    pub async fn pack(&self, path: &str) -> Result<Incoming> {
        self.client.send(Method::GET, &self.route("/archive", path), "*/*", Body::empty()).await
    }

    pub async fn unpack(&self, folder: &str, archive: Body) -> Result<()> {
        self.client.tell(Method::PUT, &self.route("/archive", folder), archive).await
    }

    async fn print(&self, path: &str) -> Result<()> {
        let mut body = self.read(path).await?;
        let mut filter = show::Filter::new(&io::stdout());
        while let Some(frame) = body.frame().await {
            let frame = frame.with_context(|| format!("{path} broke off before its end"))?;
            show::pass_on(io::stdout(), &filter.push(&frame.into_data().unwrap_or_default()))?;
        }
        show::pass_on(io::stdout(), &filter.finish(&[]))
    }

    async fn watch(&self, path: &str, recursive: bool, json: bool) -> Result<()> {
        let route = format!("{}&recursive={recursive}", self.route("/watch", path));
        let mut lines = Lines::new(self.client.send(Method::GET, &route, "*/*", Body::empty()).await?);
        while let Some(line) = lines.next().await.with_context(|| format!("the watch of {path} broke off"))? {
            if json {
                show::print_json(&line)?;
            } else {
                let event: FileEvent = serde_json::from_slice(&line)?;
                show::pass_on(io::stdout(), show::file_event(&event).as_bytes())?;
            }
        }
        Ok(())
    }
}

pub async fn act(client: &Client, FileOptions { user, action }: FileOptions) -> Result<u8> {
    let files = |id| Files { client, id, user: user.as_deref() };
    match &action {
        FileAction::Ls { id, path, json } => {
            let entries: Vec<FileInfo> = client.get(&files(id).route("/list", path)).await?;
            show::either(*json, &entries, |all| show::files(all))?;
        }
        FileAction::Stat { id, path, follow, json } => {
            show::either(*json, &files(id).stat(path, *follow).await?, show::file)?;
        }
        FileAction::Cat { id, paths } => {
            return act_on_each(paths, async |path| files(id).print(path).await).await;
        }
        FileAction::Write { id, path, mode } => {
            files(id).write(path, *mode, Body::streamed(read_from(io::stdin()))).await?;
        }
        FileAction::Mkdir { id, paths } => {
            let make = async |path: &str| {
                client.tell(Method::POST, &files(id).route("/mkdir", path), Body::empty()).await
            };
            return act_on_each(paths, make).await;
        }
        FileAction::Mv { id, from, to } => {
            let request = MoveFile { from: from.clone(), to: to.clone(), user: user.clone() };
            client.tell(Method::POST, &(sandbox_route(id) + "/files/move"), Body::json(&request)?).await?;
        }
        FileAction::Rm { id, paths, recursive, force } => {
            let route = |path: &str| format!("{}&recursive={recursive}", files(id).route("", path));
            return act_on_each(paths, async |path| client.delete(&route(path), *force).await).await;
        }
        FileAction::Watch { id, path, recursive, json } => files(id).watch(path, *recursive, *json).await?,
    }
    Ok(0)
}
