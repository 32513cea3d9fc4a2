//! The size of a service's VM.

use crate::field::Field;
use crate::model::Service;
use crate::values;
use brood_api::limits;

const LEAST_MEMORY_MIB: u32 = 64;

/// `x-brood` wins over `deploy`, and that over `mem_limit` and `cpus`.
pub fn read(item: &Field, service: &mut Service) {
    let deploy = item.get("deploy");
    let resources = deploy.get("resources");
    let wanted = resources.get("limits");
    for (key, field) in deploy.keys() {
        match key {
            "resources" => {}
            "replicas" if field.value == "1" => {}
            "labels" | "restart_policy" => field.ignored(),
            _ => field.unsupported(),
        }
    }
    resources.allow_only(&["limits"]);
    wanted.allow_only(&["memory", "cpus"]);
    let last = |fields: [_; 2]| fields.into_iter().rfind(|it: &Field| !it.value.is_null());
    if let Some(field) = last([item.get("mem_limit"), wanted.get("memory")]) {
        let limit = field.parse(values::mebibytes).filter(|mib| *mib > 0);
        service.memory_mib = limit.map_or(service.memory_mib, |mib| mib.max(LEAST_MEMORY_MIB));
        field.check(limits::memory(service.memory_mib));
    }
    if let Some(field) = last([item.get("cpus"), wanted.get("cpus")]) {
        (service.cpus, service.vcpus) = field.parse(cpus).unwrap_or((None, 1));
    }
    ours(&item.get("x-brood"), service);
}

/// The limit, and enough vCPUs to reach it.
fn cpus(text: &str) -> Result<(Option<f64>, u8), String> {
    let cpus = text.parse().ok().filter(|cpus| *cpus == 0.0 || (0.01..=32.0).contains(cpus));
    let vcpus = cpus.and_then(values::round_up).and_then(|count| u8::try_from(count).ok());
    let vcpus = vcpus.ok_or_else(|| format!("{text:?} is not a number from 0.01 to 32"))?;
    Ok((cpus.filter(|cpus| *cpus > 0.0), vcpus.max(1)))
}

/// `x-brood`.
fn ours(item: &Field, service: &mut Service) {
    fn set<T: Copy>(
        field: &Field,
        place: &mut T,
        read: fn(&str) -> Result<T, String>,
        limit: fn(T) -> Result<(), String>,
    ) {
        *place = field.parse(|text| read(text).and_then(|it| limit(it).map(|()| it))).unwrap_or(*place);
    }
    for (key, field) in item.keys() {
        match key {
            "kernel" => service.kernel = field.text(),
            "vcpus" => set(&field, &mut service.vcpus, values::whole, limits::vcpus),
            "memory" => set(&field, &mut service.memory_mib, values::mebibytes, limits::memory),
            "disk" => set(&field, &mut service.disk_mib, values::mebibytes, limits::disk),
            _ => field.unsupported(),
        }
    }
}
