//! The OpenAPI description, which is generated from the routes.

use super::{
    background, backups, builds, cells, checkpoints, commands, files, fleet, host, keys, lifecycle, network,
    sandboxes, templates, volumes,
};
use brood_api as api;
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

#[derive(OpenApi)]
#[openapi(
    info(title = "brood", description = "Served on the unix socket /run/brood/api.sock, and with a key on TCP."),
    security(("bearer" = []), ("header" = [])),
    paths(
        commands::run,
        commands::exec,
        commands::resume,
        commands::stdin,
        commands::signal,
        commands::resize,
        cells::run,
        cells::exec,
        background::start,
        background::list,
        background::log,
        background::remove,
        sandboxes::create,
        sandboxes::list,
        sandboxes::inspect,
        sandboxes::remove,
        sandboxes::logs,
        sandboxes::usage,
        lifecycle::set_timeout,
        lifecycle::pause,
        lifecycle::pause_disk,
        lifecycle::resume,
        lifecycle::fork,
        lifecycle::save,
        checkpoints::create,
        checkpoints::list,
        checkpoints::remove,
        checkpoints::roll_back,
        checkpoints::undo,
        files::read,
        files::write,
        files::remove,
        files::stat,
        files::list,
        files::mkdir,
        files::rename,
        files::watch,
        files::pack,
        files::unpack,
        network::set,
        network::connect,
        network::preview,
        builds::build,
        templates::list,
        templates::inspect,
        templates::remove,
        templates::upload,
        templates::pools,
        templates::set_pool,
        volumes::create,
        volumes::list,
        volumes::inspect,
        volumes::remove,
        keys::create,
        keys::list,
        keys::rotate,
        keys::revoke,
        host::describe,
        host::check,
        fleet::drain,
        fleet::end_drain,
        fleet::export,
        fleet::import,
        backups::back_up,
        backups::restore,
        backups::unclaimed,
        backups::recover,
        backups::discard,
        host::disk,
        host::collect,
        host::events,
        host::metrics,
    ),
    components(schemas(api::Started, api::CellEnd, api::Error))
)]
struct Routes;

pub fn description() -> utoipa::openapi::OpenApi {
    let error = Content::new(Some(Ref::from_schema_name("Error")));
    let failure = ResponseBuilder::new().description("A failure").content("application/json", error).build();
    let mut description = Routes::openapi();
    description.info.license = None;
    description.components.get_or_insert_default().add_security_schemes_from_iter([
        ("bearer", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer))),
        ("header", SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")))),
    ]);
    for path in description.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), failure.clone().into());
        }
    }
    description
}

#[test]
fn the_checked_in_description_is_current() {
    let generated = description().to_pretty_json().unwrap() + "\n";
    assert!(
        generated == include_str!("../../../../openapi.json"),
        "run: brood-daemon openapi > openapi.json"
    );
}
