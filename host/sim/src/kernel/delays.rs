//! When a thread gives way before an access or an operation, and for how long.

use crate::injection::StepKind;
use crate::state::{State, ThreadId};
use gin_device::abi::opcode;
use gin_device::observe::{KernelEvent, SourceLine, Transfer};

/// A thread gives way before one in this many of its loads and stores.
const ACCESSES_PER_TURN: u32 = 32;
/// A thread gives way before one in this many of its operations.
const OPERATIONS_PER_TURN: u32 = 4;
/// A thread that loads one element more often than this in a row is taken to be polling it.
const MAX_REPEATED_LOADS: u64 = 1000;

/// How long the other tasks run before `thread` does what it has noted, if they run at all.
pub fn delay_before(state: &mut State, thread: ThreadId, note: &KernelEvent) -> Option<u64> {
    match *note {
        KernelEvent::Access { address, writes, at, .. } => {
            before_access(state, thread, address, writes, at)
        }
        KernelEvent::Issues { peer, transfer, addition, .. } => {
            before_operation(state, thread, peer, transfer, addition.is_some())
        }
        _ => None,
    }
}

fn before_access(
    state: &mut State,
    id: ThreadId,
    address: u64,
    writes: bool,
    at: SourceLine,
) -> Option<u64> {
    let thread = &mut state.gpus.block_mut(id.block).threads[id.index];
    let is_repeat = !writes && thread.last_address == address;
    thread.last_address = address;
    thread.repeated_loads = if is_repeat { thread.repeated_loads + 1 } else { 0 };
    if thread.repeated_loads > MAX_REPEATED_LOADS {
        thread.polled_at = Some(at);
        return Some(state.scheduler.poll_delay());
    }
    let is_hostile = state.wire.links.is_none();
    (is_hostile && state.scheduler.bias.one_in(ACCESSES_PER_TURN)).then_some(0)
}

/// This also counts the operation as a step, before which an injected fault may be due.
fn before_operation(
    state: &mut State,
    thread: ThreadId,
    peer_rank: usize,
    transfer: Option<Transfer>,
    has_signal: bool,
) -> Option<u64> {
    let process = thread.block.process;
    let fault_is_due = state.count_step(process, StepKind::Operation);
    let Some(links) = &mut state.wire.links else {
        return (fault_is_due || state.scheduler.bias.one_in(OPERATIONS_PER_TURN)).then_some(1);
    };
    let member = state.gpus.block(thread.block).launch.member;
    let peer = state.communicators.process_of_rank(member, peer_rank);
    if !state.settings.nodes().is_direct(process, peer) {
        return fault_is_due.then_some(1);
    }
    // On the direct path the thread copies by itself, so it spends the modelled time.
    let crossings = match transfer.map(|transfer| transfer.opcode) {
        Some(opcode::GET) => 2,
        Some(opcode::PUT_VALUE) => 1,
        _ => u64::from(has_signal),
    };
    let bytes = transfer.map_or(0, |transfer| transfer.len);
    let now = state.scheduler.now();
    Some(links.copy_directly(process, now, bytes, crossings) - now)
}
