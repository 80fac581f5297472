//! A proxy thread runs on the cores that it is given.

use crate::fake::FakeTransport;
use crate::rig::{Rig, WORLD};
use gin_proxy::{Allocation, ControlBlock, ControlBlockLayout, Engine, Idle, Proxy};
use std::sync::Arc;

fn proxy() -> Proxy<FakeTransport> {
    let Rig { dispatcher, health, .. } = Rig::new();
    let layout =
        ControlBlockLayout { world: WORLD as usize, contexts: 8, counters: 1, ring_shift: 4 };
    let control_block =
        ControlBlock::new(Arc::new(Allocation::host(layout.bytes()).unwrap()), layout);
    let engine = Engine::new(dispatcher, Arc::new(control_block), 0);
    Proxy::spawn("pinned".into(), engine, Idle { spin: false, share_cores: true }, health).unwrap()
}

/// As the kernel reports them for the calling thread.
fn allowed_cores() -> String {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().into()
}

#[test]
fn pinning_confines_the_proxy_and_not_its_caller() {
    let proxy = proxy();
    let before = allowed_cores();
    let last = before.rsplit([',', '-']).next().unwrap();
    proxy.pin(&[last.parse().unwrap()]).unwrap();
    assert_eq!(proxy.ask(|_| Some(allowed_cores())).recv().unwrap(), last);
    assert_eq!(allowed_cores(), before);
}

#[test]
fn a_core_that_cannot_be_had_is_named() {
    let usable = allowed_cores().split([',', '-']).next().unwrap().parse().unwrap();
    for cpus in [&[99_999][..], &[usable, 99_999]] {
        let message = proxy().pin(cpus).unwrap_err().to_string();
        assert!(message.starts_with("core 99999 does not exist"), "{message}");
    }
}
