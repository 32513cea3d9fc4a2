//! Starts the service: picks up the running guests, loads the rules, and gives each thread its namespace.

use crate::census::Census;
use crate::closings::Closings;
use crate::conntrack::Conntrack;
use crate::cutter::Cutter;
use crate::filter::Filter;
use crate::keeper::Keeper;
use crate::layout::in_namespace;
use crate::names::Resolver;
use crate::netlink::Netlink;
use crate::nftables::Nftables;
use crate::server;
use crate::state::Shared;
use crate::watch::{self, Watcher};
use anyhow::{Context, Result};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
use std::os::fd::{FromRawFd, OwnedFd};

pub fn serve() -> Result<()> {
    let listener = sd_notify::listen_fds()?.next().context("no socket; start brood-net.socket instead")?;
    // SAFETY: systemd left this open for us alone.
    let listener = unsafe { OwnedFd::from_raw_fd(listener) };
    // The threads need each other, and a new process finds all that it needs in the kernel and the files.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    // With this, the programs that we run do not get back the capabilities that we drop.
    set_no_new_privs(true)?;

    let shared: &Shared = Box::leak(Box::default());
    let for_keeper = Netlink::open()?;
    let for_cutter = Netlink::open()?;
    let for_census = Netlink::open()?;
    in_namespace(|| {
        let nftables: &Nftables = Box::leak(Box::new(Nftables::open()?));
        let closings = Closings::new()?;
        let keeper = Keeper::recover(shared, nftables, Conntrack::new(for_keeper)?)?;
        let filter = Filter::load(shared, nftables)?;
        let cutter = Cutter::new(shared, nftables, Conntrack::new(for_cutter)?)?;
        let census = Census::new(shared, nftables, Conntrack::new(for_census)?)?;
        let watcher = Watcher::in_namespace(nftables)?;
        spawn("closings", move || closings.run(shared))?;
        spawn("keeper", move || keeper.run())?;
        spawn("filter", move || filter.run())?;
        spawn("cutter", move || cutter.run())?;
        spawn("census", move || census.run())?;
        spawn("watch-guests", move || watch::guard_namespace(watcher, shared, nftables))
    })?;
    // Only now, because these let guests out.
    let watcher = Watcher::on_host()?;
    watch::load_host_tables()?;
    spawn("watch-host", move || watch::guard_host(watcher))?;
    spawn("watch-routing", watch::follow_routing)?;
    let resolver = Resolver::start()?;
    spawn("names", move || resolver.answer(shared))?;

    drop_capabilities()?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    server::serve(&listener, shared)
}

fn spawn(name: &str, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(|| {
        if let Err(error) = drop_capabilities().and_then(|()| work()) {
            eprintln!("brood-net: {error:#}");
        }
        std::process::exit(1)
    })?;
    Ok(())
}

/// Each thread has its own.
fn drop_capabilities() -> Result<()> {
    let kept = CapabilitySet::NET_ADMIN;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    set_capabilities(None, sets).context("cannot drop capabilities")
}
