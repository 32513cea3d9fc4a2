//! The routes of the API's description.

use serde_json::Value;

/// Returns each route as its method and its path, such as `GET /v1/sandboxes/{id}`.
pub fn described_routes() -> Vec<String> {
    let description: Value = serde_json::from_str(include_str!("../../../../../openapi.json")).unwrap();
    let mut routes = Vec::new();
    for (path, operations) in description["paths"].as_object().unwrap() {
        let methods = operations.as_object().unwrap().keys();
        routes.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    routes
}

/// Makes a request of a route, for the sandbox `id` or the thing called `name`.
pub fn fill_in(route: &str, id: &str, name: &str) -> String {
    route
        .replace("{id}", id)
        .replace("{name}", name)
        .replace("{checkpoint}", name)
        .replace("{command}", "0")
        .replace("{port}", "80")
}
