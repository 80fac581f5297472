//! The steps beyond plain transfers and waits. They are out of line, since one function with all of
//! them would take the driver minutes to compile.

use super::Step;
use super::action::*;
use gin_device::PendingFlush;
use gin_device::prelude::*;

/// What a step of a script works on.
/// What one of these steps needs, and what it passes on to the next.
pub struct State {
    pub gin: Gin,
    pub step: Step,
    pub local: Window<u8>,
    pub remote: Window<u8>,
    pub seen: Buffer<u8>,
    pub pending: Option<PendingFlush>,
}

impl State {
    pub fn follow(&mut self, group: impl Group) -> Result<(), Fault> {
        match self.step[0] {
            PUT_WEAK..=GET_FAR => self.transfer(group),
            WAIT_MORE_FROM..=LOOK_COUNTER => self.count(group),
            FLUSH_PEER..=BARRIER => self.complete(group),
            _ => self.scatter(group),
        }
    }

    #[inline(never)]
    fn transfer(&self, group: impl Group) -> Result<(), Fault> {
        let &Self {
            gin,
            step: [what, peer, first, second, len, signal, amount],
            local,
            remote,
            ..
        } = self;
        let [peer, first, second, len, signal] =
            [peer, first, second, len, signal].map(|word| word as usize);
        let here = local.slice(second..second + len)?;
        let words = || remote.slice(..remote.len() / 8 * 8)?.cast();
        let there = gin.remote(peer, remote)?.slice(first..first + len)?;
        match what {
            PUT_WEAK => {
                gin.put_signal(group, peer, there, here, Signal::new(signal).weak().by(amount))
            }
            PUT_WORD => {
                gin.put_signal(group, peer, there, here, words()?.signal(signal)?.by(amount))
            }
            SIGNAL_WORD => gin.signal(group, peer, words()?.signal(signal)?.by(amount)),
            WAIT_WORD => gin.wait_word(group, peer, words()?, signal, amount),
            PUT_FAR => gin.put(group, peer, there, here),
            _ => gin.get(group, peer, here, there),
        }
    }

    #[inline(never)]
    fn count(&mut self, group: impl Group) -> Result<(), Fault> {
        let gin = self.gin;
        let [what, peer, .., index, amount] = self.step;
        let signal = Signal::new(index as usize);
        let counter = Counter::new(index as usize);
        match what {
            WAIT_MORE_FROM => gin.wait_more_from(group, peer as usize, signal, amount),
            WAIT_MORE => gin.wait_more(group, signal, amount),
            POLL | TEST => loop {
                match gin.test(|gin| gin.wait_more_from(group, peer as usize, signal, amount))? {
                    arrived if what == TEST => break self.append(group, [u8::from(arrived)]),
                    true => break Ok(()),
                    false => {}
                }
            },
            RESET => gin.reset_signal(group, signal),
            WAIT_COUNTER => gin.wait_counter(group, counter, amount),
            WAIT_COUNTER_MORE => gin.wait_counter_more(group, counter, amount),
            RESET_COUNTER => gin.reset_counter(group, counter),
            _ => self.append(group, gin.read_counter(counter)?.to_le_bytes()).and(group.sync()),
        }
    }

    #[inline(never)]
    fn complete(&mut self, group: impl Group) -> Result<(), Fault> {
        let gin = self.gin;
        let [what, peer, .., signal, _] = self.step;
        match (what, self.pending) {
            (FLUSH_PEER, _) => gin.flush_peer(group, peer as usize)?,
            (START_FLUSH, _) => self.pending = Some(gin.start_flush(group)?),
            (START_FLUSH_PEER, _) => {
                self.pending = Some(gin.start_flush_peer(group, peer as usize)?)
            }
            (START_QUIET, _) => self.pending = Some(gin.start_quiet(group)?),
            (FINISH_FLUSH, Some(pending)) => {
                while !gin.test(|gin| gin.finish_flush(group, pending))? {}
            }
            (QUIET, _) => gin.quiet(group)?,
            (QUIET_ALL, _) => gin.quiet_all(group)?,
            (BARRIER, _) => gin.barrier(group, gin.world(), Signal::new(signal as usize))?,
            _ => return Err(Fault::custom(what as u32)),
        }
        Ok(())
    }

    #[inline(never)]
    fn scatter(&self, group: impl Group) -> Result<(), Fault> {
        let &Self {
            gin, step: [what, peer, first, second, len, fourth, fifth], local, remote, ..
        } = self;
        let [peer, first, second, len, fourth] =
            [peer, first, second, len, fourth].map(|word| word as usize);
        let there = remote.slice(first..)?;
        let here = local.slice(second..)?;
        let [far, near] = [fifth >> 32, fifth & 0xffff_ffff].map(|stride| stride as usize);
        let shape = |to, from| Strided::new(fourth, len).destination_stride(to).source_stride(from);
        let packets = |bytes: Window<u8>| bytes.slice(..2 * len)?.cast::<Packet>();
        let data = || here.slice(..len)?.cast::<u32>();
        match what {
            PUT_STRIDED => gin.put_strided(group, peer, there, here, shape(far, near)),
            GET_STRIDED => gin.get_strided(group, peer, here, there, shape(near, far)),
            PUT_PACKETS => gin.put_packets(
                group,
                peer,
                packets(there)?,
                *data()?,
                packets(local.slice(fourth..)?)?,
                fifth as u32,
            ),
            _ => gin.wait_packets(group, peer, *data()?, packets(there)?, fifth as u32),
        }
    }

    fn append<const N: usize>(&mut self, group: impl Group, bytes: [u8; N]) -> Result<(), Fault> {
        if group.member() == 0 {
            self.seen.store_vector(0, bytes)?;
        }
        self.seen = self.seen.slice(N..)?;
        Ok(())
    }
}
