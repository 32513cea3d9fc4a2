//! `run`, `exec`, and what deals with a command afterwards.

mod detach;
mod helpers;
mod session;
mod stdin;

use crate::arguments::{CommandOptions, RunOptions};
use crate::client::{Body, Client, idempotency_key, sandbox_route};
use crate::{launch::launch, show, terminal};
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Command, CommandInfo, CommandLog, Run, Signal, Started, TerminalSize};
use helpers::Controls;
use hyper::Method;
use session::{Session, SessionKind, note_gap};
use std::io::{self, IsTerminal};
use stdin::Feeding;

const USUAL_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

pub async fn run(client: &Client, run: RunOptions) -> Result<u8> {
    let RunOptions { creation, options, entrypoint, keep, sandbox_timeout, argv, .. } = run;
    let mut command = options.command(argv)?;
    let controls = prepare(&options, &mut command)?;
    let key = idempotency_key(creation.idempotency_key.clone())?;
    let image = creation.image.clone();
    // The variables are the sandbox's, so that later commands have them too.
    let sandbox = creation.request(std::mem::take(&mut command.env), sandbox_timeout);
    if options.tty && !sandbox.env.contains_key("TERM") {
        pass_term(&mut command);
    }
    let send = async |sandbox| {
        let run = Run {
            sandbox,
            command: command.clone(),
            entrypoint: entrypoint.clone().map(|program| vec![program]),
            keep,
            background: options.detach,
        };
        let body = || Body::keyed(&run, &key);
        if options.detach {
            let Started { sandbox, .. } = client.insist(Method::POST, "/v1/run", body).await?;
            show::warning(&sandbox);
            return show::print_line(&sandbox.id).map(|()| 0);
        }
        Session::new(client, SessionKind::Run { announce: keep }, controls)
            .run(Method::POST, "/v1/run", body)
            .await
    };
    launch(client, sandbox, image, send).await
}

pub async fn exec(client: &Client, id: &str, options: CommandOptions, argv: Vec<String>) -> Result<u8> {
    let mut command = options.command(argv)?;
    let controls = prepare(&options, &mut command)?;
    if options.tty {
        pass_term(&mut command);
    }
    let route = sandbox_route(id);
    if options.detach {
        let started: Started = client.call(Method::POST, &format!("{route}/commands"), &command).await?;
        return show::print_line(&started.command.to_string()).map(|()| 0);
    }
    let session = Session::new(client, SessionKind::Exec, controls);
    session.run(Method::POST, &format!("{route}/exec"), || Body::json(&command)).await
}

/// Gives the command its terminal, if it is to have one.
fn prepare(options: &CommandOptions, command: &mut Command) -> Result<Controls> {
    let raw = options.tty && options.interactive && !options.detach;
    ensure!(!raw || io::stdin().is_terminal(), "the input device is not a TTY; leave out -t, or -i");
    command.tty = options.tty.then(|| terminal::size().unwrap_or(USUAL_SIZE));
    let stdin = options.interactive.then_some(Feeding::Own);
    Ok(Controls { stdin, raw, background: false, resize: options.tty, size: command.tty })
}

fn pass_term(command: &mut Command) {
    if let Some(term) = std::env::var("TERM").ok().filter(|term| !term.is_empty()) {
        command.env.entry("TERM".into()).or_insert(term);
    }
}

pub async fn list(client: &Client, id: &str) -> Result<Vec<CommandInfo>> {
    client.get(&format!("{}/commands", sandbox_route(id))).await
}

pub async fn attach(client: &Client, id: &str, number: u64, interactive: bool) -> Result<u8> {
    let command = list(client, id).await?.into_iter().find(|it| it.command == number);
    let command =
        command.with_context(|| format!("sandbox {id} has no command {number}; see `brood ps {id}`"))?;
    ensure!(command.background, "command {number} belongs to the client that started it; start it with -d");
    if interactive && !command.stdin {
        show::notice(&format!("command {number} was started without -i, and takes no input"));
    }
    let feeds = interactive && command.stdin && command.exit.is_none();
    let raw = feeds && command.tty && io::stdin().is_terminal();
    let stdin = feeds.then_some(if raw { Feeding::Detachable } else { Feeding::Shared });
    let controls = Controls { stdin, raw, background: true, resize: raw, size: None };
    let path = format!("{}/commands/{number}/output?offset=0", sandbox_route(id));
    Session::new(client, SessionKind::Attach, controls).run(Method::GET, &path, || Ok(Body::empty())).await
}

pub async fn print_log(client: &Client, id: &str, number: u64) -> Result<()> {
    let path = format!("{}/commands/{number}/log?offset=0&encoding=base64", sandbox_route(id));
    let log: CommandLog = client.get(&path).await?;
    if log.offset > 0 {
        note_gap(log.offset);
    }
    let decode = |text| BASE64_STANDARD.decode(text).context("cannot read the daemon's answer");
    show::guest_text(io::stdout(), &decode(log.stdout)?)?;
    show::guest_text(io::stderr(), &decode(log.stderr)?)
}

pub async fn kill(client: &Client, id: &str, number: u64, signal: i32) -> Result<()> {
    let path = format!("{}/commands/{number}/signal", sandbox_route(id));
    client.tell(Method::POST, &path, Body::json(&Signal { signal })?).await
}
