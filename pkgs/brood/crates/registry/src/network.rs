//! How the host reaches other hosts: its proxies and its resolver.

use crate::address::SystemResolver;
use crate::fault::Fault;
use crate::urls;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use reqwest::dns::Resolve;
use std::env;
use std::sync::Arc;
use url::Url;

pub struct Network {
    pub proxies: Proxies,
    pub resolver: Arc<dyn Resolve>,
}

impl Network {
    /// Takes the system's resolver, and the proxies that the process's environment names.
    pub fn of_this_host() -> Self {
        Self {
            proxies: Proxies::from_variables(|name| env::var(name).ok()),
            resolver: Arc::new(SystemResolver),
        }
    }
}

/// The values of `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`. An empty one is not set.
#[derive(Default)]
pub struct Proxies {
    pub http: String,
    pub https: String,
    pub exceptions: String,
}

impl Proxies {
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let in_either_case = |name: &str| {
            let upper = variable(name).filter(|value| !value.is_empty());
            upper.or_else(|| variable(&name.to_lowercase())).unwrap_or_default()
        };
        Self {
            http: in_either_case("HTTP_PROXY"),
            https: in_either_case("HTTPS_PROXY"),
            exceptions: in_either_case("NO_PROXY"),
        }
    }

    /// Chooses the proxy for `url`. reqwest could choose by itself, but the check on addresses must know the choice.
    pub(crate) fn choose(&self, url: &Url) -> Result<Option<Intercept>, Fault> {
        // A proxy would reach its own loopback, and not this host's.
        if urls::is_loopback(url) {
            return Ok(None);
        }
        let (variable, proxy) =
            if urls::is_secure(url) { ("HTTPS_PROXY", &self.https) } else { ("HTTP_PROXY", &self.http) };
        // A mistake in the variable must not send the pull around the proxy. Its value may hold a password.
        let unusable =
            || Fault::Lasting(format!("the daemon's {variable} is not an http:// or https:// URL"));
        let matcher =
            Matcher::builder().all(proxy).no(&self.exceptions).build_strict().map_err(|_| unusable())?;
        let origin = url.origin().ascii_serialization().parse().map_err(|_| Fault::malformed(url))?;
        match matcher.intercept(&origin) {
            Some(proxy) if !matches!(proxy.uri().scheme_str(), Some("http" | "https")) => Err(unusable()),
            choice => Ok(choice),
        }
    }
}

#[test]
fn variables_are_read_in_upper_case_and_then_in_lower_case() {
    let variables = std::collections::BTreeMap::from([
        ("HTTPS_PROXY", "upper"),
        ("https_proxy", "lower"),
        ("HTTP_PROXY", ""),
        ("http_proxy", "plain"),
        ("no_proxy", "near"),
    ]);
    let proxies = Proxies::from_variables(|name| variables.get(name).map(|value| value.to_string()));
    assert_eq!([proxies.https, proxies.http, proxies.exceptions], ["upper", "plain", "near"]);
}
