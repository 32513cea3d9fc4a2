//! The options that say how an image becomes a template.

use super::values::milliseconds;
use brood_proto::api::{Pull, Startup};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

#[derive(Args, Clone)]
pub struct ImageOptions {
    /// When to ask the registry what an image's name stands for
    #[arg(long, default_value = "missing", value_name = "WHEN", value_parser = PossibleValuesParser::new(["missing", "always", "never"])
        .try_map(|name| serde_json::from_value::<Pull>(name.into())))]
    pub pull: Pull,
    /// Boot the image with another of the host's kernels, such as full
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<String>,
}

#[derive(Args)]
pub struct StartupOptions {
    /// Start this before the snapshot, to run on in every sandbox: a shell line, or a JSON array of strings
    #[arg(long, value_name = "CMD", help_heading = STARTUP)]
    start: Option<String>,
    /// Take the snapshot once this exits with 0 [default: once --start has]
    #[arg(long, value_name = "CMD", help_heading = STARTUP)]
    ready: Option<String>,
    /// How long that may take, up to 1h [default: 2m]
    #[arg(long, value_parser = milliseconds, value_name = "TIME", help_heading = STARTUP)]
    ready_timeout: Option<u64>,
}

const STARTUP: &str = "Start-up";

impl StartupOptions {
    /// `None` if no option was given.
    pub fn request(self) -> Option<Startup> {
        let [command, ready] = [self.start, self.ready].map(|line| line.map(argv).unwrap_or_default());
        Some(Startup { command, ready, timeout_ms: self.ready_timeout })
            .filter(|it| *it != Startup::default())
    }
}

/// As a Dockerfile reads `CMD`.
fn argv(line: String) -> Vec<String> {
    serde_json::from_str(&line).unwrap_or_else(|_| vec!["/bin/sh".into(), "-c".into(), line])
}

#[test]
fn only_a_json_array_of_strings_goes_without_a_shell() {
    assert_eq!(argv(r#" ["a", "b c"]"#.into()), ["a", "b c"]);
    for line in ["a b", "[ -e /a ]", "[1]", "true"] {
        assert_eq!(argv(line.into()), ["/bin/sh", "-c", line]);
    }
}
