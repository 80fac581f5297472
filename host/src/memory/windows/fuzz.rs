//! Making a window with a rank that sends mutated messages.

use super::*;
use crate::network::Control;
use crate::{Backend, Communicator, Config, Transport, run_local};
use gin_base::outcome::pack;
use gin_fuzz::Target;
use std::sync::Mutex;

/// What rank 0 says between rounds. No step's message is like it.
const NEXT: &[u8] = b"next";
const STOP: &[u8] = b"stop";

/// Rank 1's message in one step.
fn message(value: impl serde::Serialize) -> Vec<u8> {
    [pack(Ok(value)).unwrap(), vec![Step::Window as u8]].concat()
}

/// Sends each round's messages, and then agrees to whatever rank 0 goes on to.
fn play_rank_1(control: &dyn Control, script: &Mutex<Vec<Vec<u8>>>) -> Result<()> {
    let mut messages = Vec::new().into_iter();
    loop {
        match &control.allgather(&messages.next().unwrap_or_else(|| message(())))?[0][..] {
            NEXT => messages = script.lock().unwrap().clone().into_iter(),
            STOP => return Ok(()),
            _ => {}
        }
    }
}

#[test]
fn fuzz_the_messages_that_make_a_window() {
    // A key for tcp names no file, so any may be mutated.
    let config = Config::default().backend(Backend::Cpu).transport(Transport::Tcp);
    let key = postcard::to_stdvec(&(9u32, Memory::Host, [0u8; 0].as_slice(), None::<()>)).unwrap();
    let script = Mutex::default();
    let target = Target { name: "windows", cost: 40, max_bytes: 64 << 10, least_percent: 20 };
    let body = |comm: &Communicator| {
        let control = comm.runtime().network.control();
        if comm.rank() == 1 {
            return play_rank_1(control, &script);
        }
        let mut table = WindowTable::default();
        target.run(|case| {
            // Both have dropped all earlier windows, which takes a step of its own to free.
            let dropped = BTreeSet::from_iter(
                (0..table.slots.len()).filter(|&at| table.slots[at].storage.is_some()),
            );
            let bytes = case.boundary();
            let mut messages = vec![message((bytes, 1usize, Memory::Host, &dropped))];
            messages.extend(dropped.first().map(|_| message(())));
            messages.extend([message(&key), message(true)]);
            let corrupted = case.random.usize(..messages.len() + 1);
            if let Some(message) = messages.get_mut(corrupted) {
                *message = case.mutate(message);
            }
            *script.lock().unwrap() = messages;
            control.allgather(NEXT).unwrap();
            let request =
                WindowRequest { memory: Memory::Host, element: Layout::new::<u8>(), len: 8 };
            let obtain = |bytes| Ok(Allocation::host(bytes)?);
            let outcome = case.measure(|| table.add(comm.runtime(), request, obtain).map(drop));
            comm.monitor().async_error().unwrap();
            outcome.is_ok()
        });
        control.allgather(STOP).map(drop)
    };
    run_local(2, &config, body).unwrap();
}
