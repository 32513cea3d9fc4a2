//! Reading the values of options.

use anyhow::Result;
use brood_api::{Mount, PublishedPort};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

/// A bare number is seconds.
pub fn milliseconds(text: &str) -> Result<u64> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => brood_config::parse_duration(text).map_err(anyhow::Error::msg)?,
    };
    Ok(time.as_nanos().div_ceil(1_000_000).try_into()?)
}

pub fn mebibytes(text: &str) -> Result<u32, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mi" | "mib" => Some(1),
        "g" | "gb" | "gi" | "gib" => Some(1024),
        _ => None,
    };
    let size = number.parse::<u32>().ok().zip(factor).and_then(|(number, factor)| number.checked_mul(factor));
    size.ok_or_else(|| "expected a whole number of MiB, or a size such as 512M or 2G".into())
}

pub fn mount(text: &str) -> Result<Mount, &'static str> {
    let (volume, path, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [volume, path] | [volume, path, "rw"] => (volume, path, false),
        [volume, path, "ro"] => (volume, path, true),
        _ => return Err("expected NAME:/PATH, optionally with :ro or :rw"),
    };
    if volume.starts_with(['.', '~']) || volume.contains('/') {
        return Err("a sandbox cannot mount a host path; name a volume, or copy the files with `brood cp`");
    }
    if volume.is_empty() || !path.starts_with('/') {
        return Err("expected a volume's name and an absolute path, as in cache:/var/cache");
    }
    Ok(Mount { volume: volume.into(), path: path.into(), read_only })
}

/// Linux's signals, from 1 on.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT \
                       STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

pub fn signal(text: &str) -> Result<i32, &'static str> {
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let named = SIGNALS.split(' ').zip(1..).find_map(|(known, number)| (known == name).then_some(number));
    let numbered = text.parse().ok().filter(|number| (1..=64).contains(number));
    named.or(numbered).ok_or("expected a name such as TERM, or a number from 1 to 64")
}

pub fn mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|mode| *mode <= 0o7777)
        .ok_or("expected an octal mode such as 644")
}

#[derive(Clone, Copy, Debug)]
pub struct Forward {
    pub local: SocketAddr,
    pub port: u16,
}

pub fn forward(text: &str) -> Result<Forward, &'static str> {
    let mut parts = text.rsplitn(3, ':');
    let port = guest_port(parts.next())?;
    let local = parts.next().map_or(Ok(port), str::parse).map_err(|_| "LOCAL must be 0 to 65535")?;
    Ok(Forward { local: SocketAddr::new(address(parts.next().unwrap_or("localhost"))?, local), port })
}

/// As in Docker, a host's port that is left out or empty is a free one.
pub fn published(text: &str) -> Result<PublishedPort, &'static str> {
    let (text, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    if !protocol.eq_ignore_ascii_case("tcp") {
        return Err("only TCP ports can be published");
    }
    if text.rsplit(':').take(2).any(|port| port.contains('-')) {
        return Err("a range cannot be published; give each port by itself");
    }
    let mut parts = text.rsplitn(3, ':');
    let port = guest_port(parts.next())?;
    let host_port = parts.next().filter(|it| !it.is_empty()).map_or(Ok(0), str::parse);
    let host_port = host_port.map_err(|_| "HOST_PORT must be 1 to 65535, or 0 or empty for a free one")?;
    let host_address = parts.next().map(address).transpose()?.map(|it| it.to_string());
    Ok(PublishedPort { port, host_port, host_address })
}

fn guest_port(text: Option<&str>) -> Result<u16, &'static str> {
    text.and_then(|port| port.parse().ok()).filter(|port| *port != 0).ok_or("PORT must be 1 to 65535")
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    if text == "localhost" {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let address = text.trim_start_matches('[').trim_end_matches(']').parse();
    address.map_err(|_| "ADDRESS must be an IP address, such as 0.0.0.0 or [::1]")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_names_a_volume_and_never_a_host_path() {
        let read_only = ["a:/b", "a:/b:rw", "a@key:/b:ro"].map(|text| mount(text).unwrap().read_only);
        assert_eq!(read_only, [false, false, true]);
        for text in ["/srv:/b", ".:/b", "~:/b", "a/b:/b:ro"] {
            assert!(mount(text).unwrap_err().contains("host path"), "{text}");
        }
        assert!(["a", "/b", ":/b", "a:b", "a:/b:z"].iter().all(|text| mount(text).is_err()));
    }

    #[test]
    fn signals_go_by_name_or_number() {
        let numbers = ["hup", "KILL", "SIGTERM", "stop", "SYS", "64"].map(|text| signal(text).unwrap());
        assert_eq!(numbers, [1, 9, 15, 19, 31, 64]);
        assert!(["", "0", "65", "SIG", "SIG9"].iter().all(|text| signal(text).is_err()));
    }

    #[test]
    fn a_forward_listens_on_loopback_unless_told_otherwise() {
        for (text, local) in [
            ("80", "127.0.0.1:80"),
            ("0:80", "127.0.0.1:0"),
            ("0.0.0.0:81:80", "0.0.0.0:81"),
            ("[::1]:81:80", "[::1]:81"),
        ] {
            let forward = forward(text).unwrap();
            assert_eq!((forward.local.to_string().as_str(), forward.port), (local, 80));
        }
        assert!(["", "0", "65536", ":80", "::80", "127.0.0.1:80"].iter().all(|text| forward(text).is_err()));
    }

    #[test]
    fn a_published_port_reads_as_in_docker() {
        for (text, address, host_port) in [
            ("80", None, 0),
            ("8080:80/tcp", None, 8080),
            ("0:80/TCP", None, 0),
            ("127.0.0.1::80", Some("127.0.0.1"), 0),
            ("localhost:8080:80", Some("127.0.0.1"), 8080),
            ("[::1]:8080:80", Some("::1"), 8080),
        ] {
            let wanted = PublishedPort { port: 80, host_port, host_address: address.map(String::from) };
            assert_eq!(published(text), Ok(wanted), "{text}");
        }
        for (text, complaint) in [
            ("", "PORT must be 1 to"),
            ("8080:0", "PORT must be 1 to"),
            ("65536:80", "HOST_PORT"),
            ("127.0.0.1:80", "HOST_PORT"),
            ("my-host:8080:80", "ADDRESS"),
            ("53:53/udp", "only TCP"),
            ("8000-8009:80", "range"),
        ] {
            assert!(published(text).unwrap_err().contains(complaint), "{text}");
        }
    }

    #[test]
    fn sizes_and_times_read_as_people_write_them() {
        assert_eq!(
            ["512", "512m", "2G", "2 GiB"].map(|text| mebibytes(text).unwrap()),
            [512, 512, 2048, 2048]
        );
        assert!(["", "1.5G", "-1", "9999999G", "1T"].iter().all(|text| mebibytes(text).is_err()));
        assert_eq!(
            ["2", "0.5", "500ms", "1m"].map(|text| milliseconds(text).unwrap()),
            [2000, 500, 500, 60_000]
        );
        assert!(["-1", "inf", "soon"].iter().all(|text| milliseconds(text).is_err()));
    }
}
