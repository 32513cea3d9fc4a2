//! `brood doctor`. What anybody can read is checked here, so that it shows when no daemon can start.

use crate::client::{Body, Client};
use brood_api::{Check, CheckStatus};
use hyper::Method;

/// Where an appliance lists the state of its settings, disks and certificates.
const APPLIANCE_CHECKS: &str = "/run/brood-appliance/checks.json";

pub async fn examine(client: &Client) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut fix = "check --host and the API key, which must be an admin's";
    if !client.is_remote() {
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        checks = examine_kernel(read);
        let appliance = appliance_checks(&read(APPLIANCE_CHECKS));
        // Those fail only when the daemon cannot start, and then a request would wait for ever.
        let has_no_daemon = appliance.iter().any(|check| check.status == CheckStatus::Failed);
        checks.extend(appliance);
        if has_no_daemon {
            return checks;
        }
        fix = "see `systemctl status 'brood*'`";
    }
    match client.exchange::<Vec<Check>>(Method::POST, "/v1/host/checks", Body::empty()).await {
        Ok(more) => checks.extend(more),
        Err(error) => checks.push(Check::failed("daemon", error, fix)),
    }
    checks
}

/// Other hosts have no such list.
fn appliance_checks(list: &str) -> Vec<Check> {
    if list.is_empty() {
        return Vec::new();
    }
    serde_json::from_str(list).unwrap_or_else(|error| {
        let found = format!("cannot read {APPLIANCE_CHECKS}: {error}");
        vec![Check::warning("appliance", found, "see `journalctl -u brood-status`")]
    })
}

/// `read` gives nothing for a missing file, which is how a kernel shows that it lacks a feature.
fn examine_kernel(read: impl Fn(&str) -> String) -> Vec<Check> {
    let cpu = match read("/proc/cpuinfo").split_whitespace().find(|flag| ["vmx", "svm"].contains(flag)) {
        Some(flag) => Check::passed("cpu", format!("it has {flag}")),
        None => Check::failed(
            "cpu",
            "it has neither vmx nor svm",
            "enable virtualisation in the firmware, or nesting in the hypervisor",
        ),
    };
    let mounts = read("/proc/self/mounts");
    let cgroups = match mounts.lines().rfind(|line| line.contains(" /sys/fs/cgroup cgroup2 ")) {
        None => Check::failed(
            "cgroups",
            "/sys/fs/cgroup is not cgroup v2",
            "boot with systemd.unified_cgroup_hierarchy=1",
        ),
        Some(line) if line.contains("favordynmods") => Check::passed("cgroups", "v2, with favordynmods"),
        Some(_) => Check::warning(
            "cgroups",
            "v2, but without favordynmods each new VM waits for the kernel",
            "boot with cgroup_favordynmods=1",
        ),
    };
    let risk = |name, is_on: bool, danger, fix| match is_on {
        true => Check::warning(name, danger, fix),
        false => Check::passed(name, "off"),
    };
    let is_on = |path| read(path).trim() == "1";
    vec![
        cpu,
        cgroups,
        risk(
            "smt",
            is_on("/sys/devices/system/cpu/smt/active"),
            "on, so sandboxes can spy on others that share their core",
            "boot with nosmt, unless all sandboxes are one tenant's",
        ),
        risk(
            "ksm",
            is_on("/sys/kernel/mm/ksm/run"),
            "on, so merged pages can tell a process what another holds",
            "echo 2 >/sys/kernel/mm/ksm/run",
        ),
        risk(
            "swap",
            read("/proc/swaps").lines().count() > 1,
            "on, so guests' memory can reach the disk, and warm members turn cold",
            "swapoff --all",
        ),
    ]
}

#[test]
fn each_shortcoming_of_a_kernel_is_named_with_its_fix() {
    use brood_api::CheckStatus::*;
    let statuses = |cpu: &str, mount: &str, switch: &str, swaps: &str| {
        let checks = examine_kernel(|path| {
            match path {
                "/proc/cpuinfo" => cpu,
                "/proc/self/mounts" => mount,
                "/proc/swaps" => swaps,
                _ => switch,
            }
            .into()
        });
        assert!(checks.iter().all(|check| check.fix.is_none() == (check.status == Passed)));
        checks.into_iter().map(|check| check.status).collect::<Vec<_>>()
    };
    let v1 = "tmpfs /sys/fs/cgroup tmpfs ro 0 0";
    let v2 = "cgroup2 /sys/fs/cgroup cgroup2 rw";
    assert_eq!(
        statuses("flags : fpu svm", &format!("{v2},favordynmods 0 0"), "0\n", "Filename\n"),
        [Passed; 5]
    );
    assert_eq!(statuses("flags : vmx", v2, "", ""), [Passed, Warning, Passed, Passed, Passed]);
    assert_eq!(
        statuses("flags : svm_lock", v1, "1\n", "Filename\n/swap\n"),
        [Failed, Failed, Warning, Warning, Warning]
    );
}

#[test]
fn an_appliances_checks_are_passed_on_and_a_broken_list_is_named() {
    assert!(appliance_checks("").is_empty());
    let listed =
        appliance_checks(r#"[{"name": "data", "status": "failed", "found": "locked", "fix": "unlock"}]"#);
    assert_eq!((listed[0].name.as_str(), listed[0].status), ("data", CheckStatus::Failed));
    let broken = appliance_checks("[{");
    assert_eq!((broken[0].name.as_str(), broken[0].status), ("appliance", CheckStatus::Warning));
}
