//! `port-forward` and `preview`: the ways in to a sandbox's ports.

use crate::arguments::Forward;
use crate::client::{Body, Client, sandbox_route};
use crate::show;
use anyhow::{Context, Result, ensure};
use brood_api::{CreatePreview, PORT_UPGRADE, Preview, Sandbox, SandboxState};
use hyper::Method;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};

const BUFFER: usize = 64 << 10;

pub async fn preview(client: &Client, id: &str, request: CreatePreview, json: bool) -> Result<()> {
    let path = sandbox_route(id) + "/previews";
    let preview: Preview = client.insist(Method::POST, &path, || Body::json(&request)).await?;
    show::either(json, &preview, |it| show::line(&it.url))
}

/// Returns only if it cannot begin.
pub async fn forward(client: &Client, id: &str, forwards: &[Forward]) -> Result<()> {
    let Sandbox { state, .. } = client.get(&sandbox_route(id)).await?;
    ensure!(
        matches!(state, SandboxState::Running | SandboxState::Paused),
        "sandbox {id} has ended; see `brood inspect {id}`"
    );
    let mut listeners = Vec::new();
    for &Forward { local, port } in forwards {
        let listener = TcpListener::bind(local).await.map_err(|error| {
            anyhow::anyhow!("cannot listen on {local}: {error}; 0:{port} picks a free port")
        })?;
        listeners.push((listener, port));
    }
    for (listener, port) in listeners {
        show::print_line(&format!("{} -> {port}", listener.local_addr()?))?;
        tokio::spawn(serve(client.clone(), listener, format!("{}/ports/{port}", sandbox_route(id)), port));
    }
    std::future::pending().await
}

async fn serve(client: Client, listener: TcpListener, route: String, port: u16) {
    loop {
        match listener.accept().await {
            Ok((local, _)) => {
                let client = client.clone();
                let route = route.clone();
                tokio::spawn(async move {
                    if let Err(error) = relay(&client, &route, local).await {
                        show::notice(&format!("cannot forward a connection to port {port}: {error:#}"));
                    }
                });
            }
            Err(error) => {
                show::notice(&format!("cannot accept a connection for port {port}: {error}"));
                // We are out of descriptors or memory, until some connection ends.
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn relay(client: &Client, route: &str, mut local: TcpStream) -> Result<()> {
    local.set_nodelay(true).context("cannot set up the socket")?;
    let mut guest = client.upgrade(route, PORT_UPGRADE).await?;
    // Browsers reset connections all the time, so that is not worth a message.
    let _ = tokio::io::copy_bidirectional_with_sizes(&mut local, &mut guest, BUFFER, BUFFER).await;
    Ok(())
}
