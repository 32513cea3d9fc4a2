//! The list of services.

use super::health;
use super::instance::{Instance, State};
use crate::client::Client;
use crate::show::{self, table};
use anyhow::Result;
use brood_api::PublishedPort;
use futures_util::future::try_join_all;
use serde::Serialize;

#[derive(Serialize)]
struct Row<'a> {
    service: &'a str,
    sandbox: &'a str,
    state: &'static str,
    exit_code: Option<u8>,
    /// For people: what ended it, unless that was its own doing.
    reason: Option<String>,
    health: Option<&'static str>,
    ports: &'a [PublishedPort],
}

pub async fn print(client: &Client, instances: &[Instance], json: bool) -> Result<()> {
    let rows = try_join_all(instances.iter().map(|instance| row(client, instance))).await?;
    show::either(json, &rows, |rows| {
        let reason = |row: &Row| row.reason.clone().unwrap_or_default();
        let headings =
            ["SERVICE", "SANDBOX", "STATE", "HEALTH", "PORTS", table::heading_if("REASON", rows, reason)];
        table::headed(headings, rows, |row| {
            [
                row.service.into(),
                row.sandbox.into(),
                row.exit_code.map_or(row.state.into(), |code| format!("{} ({code})", row.state)),
                row.health.unwrap_or_default().into(),
                row.ports.iter().map(port).collect::<Vec<_>>().join(", "),
                reason(row),
            ]
        })
    })
}

async fn row<'a>(client: &Client, instance: &'a Instance) -> Result<Row<'a>> {
    let (state, exit_code, reason, health) = match instance.state(client).await? {
        State::Running(_) => ("running", None, None, health::now(client, instance).await?),
        State::Exited(_, exit) => ("exited", Some(exit.code), exit.message, None),
        State::Paused => ("paused", None, None, None),
        State::Dead(why) => ("dead", None, Some(why), None),
    };
    let Instance { service, sandbox, .. } = instance;
    let ports = if sandbox.state.is_alive() { &sandbox.ports[..] } else { &[] };
    Ok(Row { service, sandbox: &sandbox.id, state, exit_code, reason, health, ports })
}

fn port(PublishedPort { port, host_port, host_address }: &PublishedPort) -> String {
    match host_address.as_deref().unwrap_or("0.0.0.0") {
        address if address.contains(':') => format!("[{address}]:{host_port}->{port}"),
        address => format!("{address}:{host_port}->{port}"),
    }
}
