//! Turns reqwest's errors into faults, by the types of their causes.

use crate::address::NoPublicAddress;
use crate::fault::{Fault, quote};
use crate::route::Route;
use crate::urls;
use std::error::Error;
use std::time::Duration;
use std::{io, iter};
use url::Url;

/// Explains why no connection to `url` came about.
pub fn not_connected(url: &Url, route: &Route, timeout: Duration, error: &reqwest::Error) -> Fault {
    let host = urls::authority(url);
    if find_cause::<NoPublicAddress>(error).is_some() {
        return Fault::private_address(url);
    }
    let why = if error.is_timeout() { format!("it sent nothing for {timeout:?}") } else { root_cause(error) };
    if error.proxy_url().is_some() {
        return Fault::Unreachable(format!(
            "cannot reach the proxy for {host}: {why}; check the daemon's proxy"
        ));
    }
    // The proxy may have been led to a private address, of which a tenant must learn nothing: neither whether
    // its port is open, nor the names in its certificate.
    if route.proxy.is_some() && route.public_only {
        return Fault::Unreachable(format!(
            "cannot reach {host} through the proxy; check the name and its certificate, or ask an admin to try"
        ));
    }
    let tls_error = find_cause::<rustls::Error>(error);
    if let Some(rustls::Error::InvalidCertificate(_)) = tls_error {
        return Fault::Lasting(format!(
            "cannot set up TLS with {host}: {why}; its certificate must name it, and come from the system's \
             authorities or the ca_file in [registries.\"{host}\"]"
        ));
    }
    if tls_error.is_some() || (urls::is_secure(url) && hung_up(error)) {
        return Fault::Unreachable(format!(
            "cannot set up TLS with {host}: {why}; for plain HTTP, set insecure in [registries.\"{host}\"]"
        ));
    }
    let way = if route.proxy.is_some() { " through the proxy" } else { "" };
    Fault::Unreachable(format!("cannot reach {host}{way}: {why}; check the name and the host's network"))
}

/// Explains an error on a connection that had come about.
pub fn broken(url: &Url, error: reqwest::Error) -> Fault {
    if error.is_builder() {
        return Fault::malformed(url);
    }
    let host = urls::authority(url);
    let error = error.without_url();
    let why = root_cause(&error);
    if find_cause::<hyper::Error>(&error).is_some_and(hyper::Error::is_parse) {
        return Fault::Lasting(format!("{host} does not answer as a registry: {why}"));
    }
    Fault::Passing(format!("the connection to {host} broke: {why}"), None)
}

pub fn silent(url: &Url, timeout: Duration) -> Fault {
    let host = urls::authority(url);
    Fault::Lasting(format!("{host} sent nothing for {timeout:?}; try again, or raise pull_timeout"))
}

fn hung_up(error: &reqwest::Error) -> bool {
    let mut io_errors = causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    io_errors.any(|it| matches!(it.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset))
}

/// Gives the words of the innermost cause. The outer ones say little, and reqwest's own shows the whole URL.
fn root_cause(error: &reqwest::Error) -> String {
    causes(error).last().map(|cause| quote(&cause.to_string())).unwrap_or_default()
}

fn find_cause<T: Error + 'static>(error: &reqwest::Error) -> Option<&T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(error.source(), |&cause| match cause.downcast_ref::<io::Error>() {
        // The `source` of an `io::Error` skips the error that it wraps.
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => cause.source(),
    })
}
