//! The port that E2B's code interpreter SDKs call. Whoever reaches it runs code as root, so it is never public.

use super::errors::unsupported;
use crate::http::Room;
use crate::http::interpreter::{self, Execution};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method};
use axum::response::Response;
use brood_core::host::tokens::Scope;
use brood_core::state::defaults::check_env;
use brood_core::{Core, Error, Result, refuse};
use futures_util::StreamExt;

const EXECUTE: &str = "/execute";
/// Agents put whole images and tables into a cell's code.
const MAX_BODY_BYTES: usize = 4 << 20;

/// Lets a request in, or refuses it.
///
/// The SDKs send only the traffic token with their calls on contexts. Visitors of a sandbox's other ports may have that
/// token, so running a cell takes the access token.
pub async fn admit(core: &Core, id: &str, head: &Parts) -> Result<()> {
    core.sandbox(id)?;
    let signer = core.signer_for(id).await?;
    let has_token =
        |header, scope| head.headers.get(header).is_some_and(|it| signer.accepts(scope, id, it.as_bytes()));
    let may_pass = has_token("x-access-token", Scope::Envd)
        || (is_about_contexts(head) && has_token("e2b-traffic-access-token", Scope::Traffic));
    if !may_pass {
        refuse!(
            Unauthorized,
            "the code interpreter takes the sandbox's access token, under a key that still stands"
        );
    }
    Ok(())
}

fn is_about_contexts(head: &Parts) -> bool {
    let parts: Vec<_> = head.uri.path().split('/').skip(1).collect();
    matches!(parts[..], ["contexts"] | ["contexts", _] | ["contexts", _, "restart"])
}

/// Passes on a request that has been admitted, and streams the answer back.
pub async fn serve(core: &Core, id: &str, request: Request) -> Result<Response> {
    let sandbox = core.sandbox(id)?;
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let mut room = Room::new(sandbox.owner_key());
    let body = read(body, &mut room).await?;
    let answer = if head.method == Method::POST && path == EXECUTE {
        let execution: Execution = serde_json::from_slice(&body).map_err(Error::bad_request)?;
        drop(body);
        if let Some(env) = &execution.env_vars {
            check_env(env)?;
        }
        let worker = interpreter::prepare(&sandbox, &execution).await?;
        interpreter::execute(&sandbox, &worker, execution).await?
    } else if is_about_contexts(&head) || path == "/health" {
        interpreter::call(&sandbox, head.method.clone(), path, body.into()).await?
    } else {
        return Err(unsupported(format_args!("{} {path} on the code interpreter's port", head.method)));
    };
    restate(answer)
}

async fn read(body: Body, room: &mut Room) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut chunks = crate::http::extract::chunks(body);
    while let Some(chunk) = chunks.next().await.transpose()? {
        if bytes.len() + chunk.len() > MAX_BODY_BYTES {
            refuse!(TooLarge, "the request is over the limit of {MAX_BODY_BYTES} bytes");
        }
        room.resize(bytes.len() + chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// Keeps the status and the body. A guest's headers could steer a gateway, or send the SDK elsewhere with its token.
fn restate(answer: Response) -> Result<Response> {
    let status = answer.status();
    if !matches!(status.as_u16(), 200 | 400 | 404) {
        return Err(interpreter::broke_off(format_args!("it answered {status}")));
    }
    // As a stream it has no known length, so the gate does not gather it in memory.
    let mut restated = Response::new(Body::from_stream(answer.into_body().into_data_stream()));
    *restated.status_mut() = status;
    restated.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    restated.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(restated)
}
