//! A kernel that carries out a list of operations, so that a case can state its own.

pub mod action;
mod out_of_line;

use gin_device::prelude::*;
use out_of_line::State;

/// An action from [`action`], a peer, and up to five operands.
pub type Step = [u64; 7];

/// Which group carries out the steps. The launch has exactly one of it.
pub mod by {
    /// One thread.
    pub const THREAD: u32 = 0;
    /// One warp.
    pub const WARP: u32 = 1;
    /// One block.
    pub const BLOCK: u32 = 2;
}

/// Carries out `steps` in order. Peers' puts land in `remote`, and their gets read it.
#[kernel]
pub fn script(
    gin: Gin,
    group: u32,
    steps: Buffer<Step>,
    local: Window<u8>,
    remote: Window<u8>,
    seen: Buffer<u8>,
) -> Result<(), Fault> {
    match group {
        by::THREAD => follow(gin, gin.thread(), gin.warp(), steps, local, remote, seen),
        by::WARP => follow(gin, gin.warp(), gin.warp(), steps, local, remote, seen),
        _ => follow(gin, gin.block(), gin.block(), steps, local, remote, seen),
    }
}

/// `same` has the members of `group`. A lone thread passes its warp, which saves a copy of the code.
fn follow(
    mut gin: Gin,
    group: impl Group,
    same: impl Group,
    steps: Buffer<Step>,
    local: Window<u8>,
    remote: Window<u8>,
    mut seen: Buffer<u8>,
) -> Result<(), Fault> {
    let plain = gin;
    let mut pending = None;
    let mut context = 0;
    for index in 0..steps.len() {
        let step @ [what, peer, first, second, len, signal, amount] = steps.load(index)?;
        let peer = peer as usize;
        let len = len as usize;
        let signal = Signal::new(signal as usize);
        let there = || remote.slice(first as usize..)?.slice(..len);
        let here = || local.slice(second as usize..)?.slice(..len);
        match what {
            action::PUT => gin.put(group, peer, there()?, here()?)?,
            action::PUT_SIGNAL => {
                gin.put_signal(group, peer, there()?, here()?, signal.by(amount))?
            }
            action::GET => gin.get(group, peer, here()?, there()?)?,
            action::PUT_VALUE => put_value(gin, group, peer, there()?, second)?,
            action::PUT_VALUE_SIGNAL => {
                gin.put_value_signal(group, peer, there()?.cast()?, 0, second, signal.by(amount))?
            }
            action::SIGNAL => gin.signal(group, peer, signal.by(amount))?,
            action::WAIT_FROM => gin.wait_from(group, peer, signal, amount)?,
            action::WAIT_TOTAL => gin.wait_total(group, signal, amount)?,
            action::WAIT_NEXT => gin.wait_next_from(group, peer, signal)?,
            action::FLUSH => gin.flush(group)?,
            action::CONTEXT => (gin, context) = (gin.context(first as usize)?, first as usize),
            action::COUNTING if amount == 0 => gin = plain.context(context)?,
            action::COUNTING => gin = gin.counting(Counter::new(signal.index()))?,
            action::TIMEOUT => gin = gin.with_timeout(Duration::from_micros(first)),
            action::LOOK_REMOTE | action::LOOK_LOCAL => {
                let from = if what == action::LOOK_REMOTE { there()? } else { here()? };
                // From the end, which arrives last.
                for at in group.stride(len).map(|at| len - 1 - at) {
                    seen.store(at, from.load(at)?)?;
                }
                seen = seen.slice(len..)?;
                group.sync()?; // A later step may overwrite it.
            }
            action::LOOK_SIGNAL => {
                if group.member() == 0 {
                    seen.store_vector(0, gin.read_signal_from(peer, signal)?.to_le_bytes())?;
                    seen.store_vector(8, gin.read_signal(signal)?.to_le_bytes())?;
                }
                seen = seen.slice(16..)?;
                group.sync()?; // A later step may reset it.
            }
            action::FILL => {
                for at in group.stride(len) {
                    here()?.store(at, first as u8)?;
                }
            }
            _ => {
                let mut state = State { gin, step, local, remote, seen, pending };
                state.follow(same)?;
                (seen, pending) = (state.seen, state.pending);
            }
        }
    }
    Ok(())
}

fn put_value(
    gin: Gin,
    group: impl Group,
    peer: usize,
    to: Window<u8>,
    value: u64,
) -> Result<(), Fault> {
    let [a, b, c, ..] = value.to_le_bytes();
    match to.len() {
        1 => gin.put_value(group, peer, to, 0, a),
        2 => gin.put_value(group, peer, to.cast()?, 0, value as u16),
        3 => gin.put_value(group, peer, to.cast()?, 0, [a, b, c]),
        4 => gin.put_value(group, peer, to.cast()?, 0, value as u32),
        _ => gin.put_value(group, peer, to.cast()?, 0, value),
    }
}
