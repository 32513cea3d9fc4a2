//! Faults under steady load. No create may fail, and the sandbox and the command from before must go on.

use crate::support::{Host, until, until_eq};
use serde_json::json;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

#[derive(Default)]
struct Load {
    served: AtomicUsize,
    is_over: AtomicBool,
}

impl Load {
    fn repeat(&self, request: impl Fn()) {
        let _end = EndOfLoad(self);
        while !self.is_over.load(SeqCst) {
            request();
            self.served.fetch_add(1, SeqCst);
        }
    }

    /// Waits until so many more requests have been served, or one has failed.
    fn advance(&self, count: usize) {
        let goal = self.served.load(SeqCst) + count;
        until(|| self.served.load(SeqCst) >= goal || self.is_over.load(SeqCst));
    }
}

/// When one thread fails or finishes, this stops the others.
struct EndOfLoad<'a>(&'a Load);

impl Drop for EndOfLoad<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

/// Causes the faults while runs, creates and removals of `base` go on.
fn under_load(host: &Host, cause_faults: impl FnOnce(&Load)) {
    host.fill_pool("base", json!({ "hot": 4 }));
    let old = host.create("base");
    let mut command = host.stream_exec(&old, "echo up; await /stop; echo end");
    assert_eq!(command.next_output(), "up");

    let load = Load::default();
    std::thread::scope(|threads| {
        let _end = EndOfLoad(&load);
        threads.spawn(|| load.repeat(|| assert_eq!(host.run("base", "echo served"), "served")));
        threads.spawn(|| load.repeat(|| host.remove(&host.create("base")).succeeds()));
        load.advance(2);
        cause_faults(&load);
        load.advance(4);
    });

    host.exec(&old, "write /stop now");
    assert_eq!(command.next_output(), "end");
    until_eq(|| host.list(), [old]);
}

#[test]
fn broken_members_are_reaped_with_their_cause() {
    let host = Host::with("probe_interval = '1h'");
    host.build("idle", json!({ "memory_mib": 64 }));
    let dead = host.fill_pool("idle", json!({ "hot": 1 })).members.remove(0).id;
    under_load(&host, |_| {
        let mut events = host.events();
        let mut causes = BTreeMap::new();
        let mut cause_of = |id: &String| {
            while !causes.contains_key(id) {
                let reaped = events.next_event("member_reaped");
                causes.insert(reaped.id.unwrap(), reaped.cause.unwrap());
            }
            causes[id].clone()
        };
        host.machine.kill(&dead);
        assert_eq!(cause_of(&dead), "died");

        // The members that start from now on are probed at once.
        host.reload("probe_interval = '1ms'\nprobe_timeout = '200ms'");
        let probe = host.machine.trap("Probe");
        host.set_pool("idle", json!({ "hot": 2 })).succeeds();
        let silent = probe.wait();
        assert_eq!(cause_of(&silent), "unresponsive");
        host.reload("");
        assert!(host.full_pool("idle").members.iter().all(|member| member.id != dead && member.id != silent));
        host.try_run("base", "panic").fails_with("panicked");
    });
}

#[test]
fn a_corrupt_or_deleted_snapshot_is_rebuilt_and_a_broken_template_fails_alone() {
    let host = Host::new();
    let broken = host.build_own_image("broken").template;
    let snapshot = host.snapshot_of("base");
    under_load(&host, |load| {
        File::options().write(true).open(host.root_disk_of(&broken)).unwrap().set_len(2048).unwrap();
        host.set_pool("broken", json!({ "hot": 4 })).succeeds();

        let mut events = host.events();
        let memory = File::options().write(true).open(snapshot.join("memory")).unwrap();
        memory.write_all_at(b"corrupt", 100 << 20).unwrap();
        let set_aside = events.next_event("snapshot_set_aside");
        assert_eq!(set_aside.template.unwrap(), "base");
        assert!(set_aside.message.contains("overwritten"));
        until(|| snapshot.exists());
        load.advance(2);
        fs::rename(&snapshot, host.path("deleted")).unwrap();
        until(|| snapshot.exists());

        let pool = host.await_pool("broken", |pool| pool.failures > 1);
        assert_eq!(pool.hot, 0);
        assert!(pool.why_not_full.unwrap().contains("root disk is unusable"));
        until(|| host.metrics()[r#"brood_pool_backoff_seconds{template="broken"}"#] > 0.0);
        host.ask("DELETE /v1/templates/broken").succeeds();
    });
}
