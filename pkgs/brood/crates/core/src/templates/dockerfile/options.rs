//! The sizes of a build's VMs, and the checks on a request for a build.

use crate::error::{Context, Error, Result};
use crate::host::policy;
use crate::refuse;
use crate::state::defaults::check_env;
use brood_api::{BuildTemplate, Dockerfile, Network, limits};
use brood_wire::zygote::Shape;

const MAX_CREDENTIALS: usize = 64;

pub fn shape_of(options: &Dockerfile) -> Shape {
    Shape {
        vcpus: options.vcpus.unwrap_or(1),
        memory_mib: options.memory_mib.unwrap_or(Dockerfile::MEMORY_MIB),
    }
}

pub fn disk_mib(options: &Dockerfile) -> u32 {
    options.disk_mib.unwrap_or(Dockerfile::DISK_MIB)
}

/// Checks all of a request for a build but the Dockerfile's text.
pub fn check(request: &BuildTemplate, options: &Dockerfile, is_admin: bool) -> Result<()> {
    if !request.image.is_empty() || request.credential.is_some() {
        refuse!(BadRequest, "`dockerfile` stands in place of `image` and `credential`");
    }
    if options.context.as_ref().is_some_and(|context| !context.starts_with("upload:")) {
        refuse!(BadRequest, "the context is not `upload:ID`; send a tar to /v1/uploads first");
    }
    if options.credentials.len() > MAX_CREDENTIALS {
        refuse!(BadRequest, "`credentials` is over the limit of {MAX_CREDENTIALS} registries");
    }
    check_guest(options, is_admin).context("in `dockerfile`")
}

/// Checks what the build's VMs are to be given.
fn check_guest(options: &Dockerfile, is_admin: bool) -> Result<()> {
    shape_of(options).check().map_err(Error::bad_request)?;
    limits::disk(disk_mib(options)).map_err(Error::bad_request)?;
    check_env(&options.args)?;
    policy::check(&options.network, &Network::default(), is_admin)
}
