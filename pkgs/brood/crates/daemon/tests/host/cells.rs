//! Cells of code, through `/v1` and through the port that E2B's SDKs call. The interpreter is a fake one.

use crate::support::{Answer, Client, Host, until};
use brood_api::{CellOutcome, CommandInfo, EndCause, ErrorCode, Sandbox, SandboxState, stream};
use serde_json::{Value, json};

fn exec(client: &Client, id: &str, cell: Value) -> Answer {
    client.begin_action(id, "code", cell).answer()
}

/// Returns the code that has the fake interpreter send these events.
fn answering(events: &[Value]) -> String {
    let lines: String = events.iter().map(|event| format!("{event}\n")).collect();
    format!("lines {lines}")
}

fn has_connections(host: &Host, id: &str) -> bool {
    // A fake worker lists them among its commands.
    !host.get::<Vec<CommandInfo>>(&format!("/v1/sandboxes/{id}/commands")).is_empty()
}

#[test]
fn a_cell_gives_its_output_results_and_first_error() {
    let host = Host::new();
    let id = host.create("base");
    let code = answering(&[
        json!({ "type": "keepalive" }),
        json!({ "type": "stdout", "text": "a" }),
        json!({ "type": "stderr", "text": "b" }),
        json!({ "type": "result", "is_main_result": true, "text": "[1]", "json": [1], "extra": {} }),
        json!({ "type": "error", "name": "First", "value": "v", "traceback": "t" }),
        json!({ "type": "error", "name": "Second", "value": "", "traceback": "" }),
        json!({ "type": "end_of_execution" }),
    ]);
    let expected = json!({
        "stdout": "a", "stderr": "b", "timed_out": false, "truncated": false,
        "results": [{ "is_main_result": true, "text": "[1]", "json": [1] }],
        "error": { "name": "First", "value": "v", "traceback": "t" },
    });
    assert_eq!(exec(&host, &id, json!({ "code": code })).json::<Value>(), expected);

    let streaming = host.with_header("accept", stream::MEDIA_TYPE);
    let mut frames = streaming.begin_action(&id, "code", json!({ "code": code })).stream();
    let kinds: Vec<u8> = std::iter::from_fn(|| frames.next_frame()).map(|(kind, _)| kind).collect();
    assert_eq!(kinds, [stream::STDOUT, stream::STDERR, stream::RESULT, stream::CELL_END]);
}

#[test]
fn the_interpreter_gets_the_sandboxs_variables_beside_the_cells() {
    let host = Host::new();
    let id = host.create_with(json!({ "template": "base", "env": { "A": "sandbox" } })).id;
    let cell = json!({ "code": "echo", "env": { "B": "cell" }, "context": "mine", "restart": true });
    let request = exec(&host, &id, cell).json::<CellOutcome>().stdout;
    let sent: Value = serde_json::from_str(request.split_once("\r\n\r\n").unwrap().1).unwrap();
    assert_eq!(sent["sandbox_env_vars"]["A"], "sandbox");
    assert_eq!(sent["env_vars"], json!({ "B": "cell" }));
    assert_eq!([&sent["context_id"], &sent["restart"]], [&json!("mine"), &json!(true)]);
}

#[test]
fn a_sandbox_that_was_made_for_a_cell_ends_with_it() {
    let host = Host::new();
    let request = |cell| json!({ "sandbox": { "template": "base" }, "cell": cell });
    let last_cause = || {
        until(|| host.list().is_empty());
        let all: Vec<Sandbox> = host.get("/v1/sandboxes?all=true");
        all.into_iter().max_by_key(|it| it.created_at.clone()).unwrap().end_cause
    };
    host.send("POST /v1/code", request(json!({ "code": "echo" }))).succeeds();
    assert_eq!(last_cause(), Some(EndCause::Exited));

    let outcome: CellOutcome =
        host.send("POST /v1/code", request(json!({ "code": "hang", "timeout_ms": 1 }))).json();
    assert!(outcome.timed_out);
    assert_eq!(last_cause(), Some(EndCause::TimedOut));

    let streaming = host.with_header("accept", stream::MEDIA_TYPE);
    let mut frames = streaming.begin("POST /v1/code", request(json!({ "code": "hang" }))).stream();
    assert_eq!(frames.next_output(), "on");
    drop(frames);
    assert_eq!(last_cause(), Some(EndCause::Abandoned));
}

#[test]
fn a_timeout_or_a_client_that_leaves_hangs_up_on_the_interpreter() {
    let host = Host::new();
    let id = host.create("base");
    assert!(exec(&host, &id, json!({ "code": "hang", "timeout_ms": 1 })).json::<CellOutcome>().timed_out);
    until(|| !has_connections(&host, &id));

    let waiting = host.begin_action(&id, "code", json!({ "code": "hang" }));
    until(|| has_connections(&host, &id));
    waiting.abandon();
    until(|| !has_connections(&host, &id));
    assert_eq!(host.inspect(&id).state, SandboxState::Running);
}

#[test]
fn a_cell_fails_when_its_sandbox_is_removed() {
    let host = Host::new();
    let id = host.create("base");
    let waiting = host.begin_action(&id, "code", json!({ "code": "hang" }));
    until(|| has_connections(&host, &id));
    host.remove(&id).succeeds();
    assert!(waiting.answer().status >= 400);
}

#[test]
fn a_hostile_interpreter_gets_an_error_and_bounded_room() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let id = tenant.create("base");
    let run = |code: &str| exec(&tenant, &id, json!({ "code": code }));
    run("lines {\"type\": \"stdout\", \"text\": 1}\n").fails_with("cannot be read");
    run("lines {\"type\": \"keepalive\"}\n").fails_with("ended early");
    run("status 302").fails_with("answered 302");
    assert_eq!(run("status 400").fails_with("its own words").code, ErrorCode::BadRequest);

    let result = json!({ "type": "result", "is_main_result": false });
    let outcome: CellOutcome = run(&format!("repeat 1001 {result}\n")).json();
    assert!(outcome.truncated && outcome.results.len() == 1000);
}

#[test]
fn a_bad_cell_is_refused_before_a_sandbox_is_made() {
    let host = Host::new();
    for (cell, words) in [
        (json!({ "code": "", "timeout_ms": 0 }), "timeout"),
        (json!({ "code": "", "context": "a/b" }), "context name"),
        (json!({ "code": "", "env": { "A=B": "" } }), "A=B"),
    ] {
        host.send("POST /v1/code", json!({ "sandbox": { "template": "base" }, "cell": cell }))
            .fails_with(words);
    }
    assert!(host.list_all().is_empty());
}

/// Makes a sandbox whose other ports are public. Returns its id, a client of its interpreter, and its two tokens.
fn public_sandbox(host: &Host, tenant: &Client) -> (String, Client, [String; 2]) {
    let made: Value = tenant.send("POST /sandboxes", json!({ "templateID": "base" })).json();
    let text = |field: &str| made[field].as_str().unwrap().to_owned();
    let id = text("sandboxID");
    let visitor = host.stranger().with_header("host", &format!("49999-{id}.localhost"));
    (id, visitor, [text("envdAccessToken"), text("trafficAccessToken")])
}

#[test]
fn the_interpreters_port_is_never_public() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let (id, visitor, [access, traffic]) = public_sandbox(&host, &tenant);
    let (_, _, [others_access, _]) = public_sandbox(&host, &tenant);
    let statuses = |client: &Client| {
        [client.send("POST /execute", json!({ "code": "echo" })).status, client.ask("GET /contexts").status]
    };
    let by_address =
        host.stranger().with_header("e2b-sandbox-id", &id).with_header("e2b-sandbox-port", "49999");
    for client in [&visitor, &by_address] {
        assert_eq!(statuses(client), [401, 401]);
        assert_eq!(statuses(&client.with_header("x-access-token", &others_access)), [401, 401]);
        assert_eq!(statuses(&client.with_header("e2b-traffic-access-token", &traffic)), [401, 200]);
        assert_eq!(statuses(&client.with_header("x-access-token", &access)), [200, 200]);
    }
    let with_traffic = visitor.with_header("e2b-traffic-access-token", &traffic);
    assert_eq!(with_traffic.send("POST /contexts/../execute", json!({ "code": "echo" })).status, 401);
    tenant.begin_action(&id, "previews", json!({ "port": 49999 })).answer().fails_with("code interpreter");
    host.try_create(json!({ "template": "base", "ports": [{ "port": 49999 }] }))
        .fails_with("code interpreter");

    host.ask("DELETE /v1/keys/app").succeeds();
    assert_eq!(statuses(&visitor.with_header("x-access-token", &access)), [401, 401]);
}

#[test]
fn the_guest_sees_no_token_and_cannot_redirect_the_sdk() {
    let host = Host::new();
    let (_, visitor, [access, traffic]) = public_sandbox(&host, &host.tenant("app"));
    let client =
        visitor.with_header("x-access-token", &access).with_header("e2b-traffic-access-token", &traffic);
    let answer = client.send("POST /execute", json!({ "code": "echo" }));
    assert!(answer.text().contains("sandbox_env_vars"));
    assert!(!answer.text().contains(&access) && !answer.text().contains(&traffic));
    assert!(!answer.headers.contains_key("location"));
    assert_eq!(client.send("POST /execute", json!({ "code": "status 307" })).status, 500);
    assert_eq!(client.send("POST /execute", json!({ "code": "status 404" })).status, 404);
}
